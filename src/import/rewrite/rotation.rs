//! Turns transformers' `rotate_half(x) * sin` into a roll times the signed sines, which a compiled
//! step fuses into one kernel with the rest of the rotation, in both passes.

use super::rewriter::{Rewriter, dim};
use crate::import::format::{Arg, Id, Node};

const PAIR: [&str; 2] = ["self", "other"];

pub(super) fn rule(rewriter: &mut Rewriter, node: &Node) -> Option<Vec<Id>> {
    let [turned, sines] = node.matching("mul.Tensor", PAIR)?;
    let [parts, axis] = rewriter.made(&turned, "cat", ["tensors", "dim"])?;
    let ([negated, low], ty) =
        (<&[Arg; 2]>::try_from(parts.items()).ok()?, &rewriter.types[turned.id()?]);
    let [high] = rewriter.made(negated, "neg", ["self"])?;
    let (last, sines) =
        (dim(&axis, ty.shape.len()).filter(|it| it + 1 == ty.shape.len())?, sines.id()?);
    let (dtype, shape, half) = (ty.dtype, ty.shape.clone(), ty.shape[last] / 2);
    let source = |part: &Arg, first: usize| {
        let [x, axis, start, _] =
            rewriter.made(part, "slice.Tensor", ["self", "dim", "start", "end"])?;
        let is_half = dim(&axis, shape.len()) == Some(last)
            && (start.int() == Some(first as i64) || first == 0 && start == Arg::None)
            && rewriter.shape(part.id()?)[last] == half;
        x.id().filter(|&it| is_half && rewriter.types[it] == *ty)
    };
    let x = source(low, 0).filter(|&it| Some(it) == source(&high, half))?;
    let of_sines = rewriter.shape(sines);
    let fits = half > 0
        && dtype.is_float()
        && rewriter.types[node.results[0]] == *ty
        && (rewriter.dtype(sines), of_sines.last()) == (dtype, Some(&(2 * half)));
    fits.then_some(())?;

    let signs = [-1.0, 1.0]
        .map(|it| rewriter.emit("full", [("fill_value", Arg::Float(it))], dtype, &[half]));
    let signs = [("tensors", Arg::List(signs.map(Arg::from).into())), ("dim", Arg::Int(0))];
    let signs = rewriter.emit("cat", signs, dtype, &[2 * half]);
    let roll = [("self", x.into()), ("shifts", Arg::ints([half])), ("dims", Arg::ints([last]))];
    let rolled = rewriter.emit("roll", roll, dtype, &shape);
    let mut product = |[a, b]: [Id; 2], shape| {
        rewriter.emit("mul.Tensor", [("self", a.into()), ("other", b.into())], dtype, shape)
    };
    let signed = product([sines, signs], &of_sines);
    Some(vec![product([rolled, signed], &shape)])
}
