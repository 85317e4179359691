//! A chain of elementwise functions, a block at a time, so that its values stay in the cache.

use std::ops::Range;

use smallvec::SmallVec;

use super::elementwise::{Functions, choose, silu_with_slope};
use super::number::Float;
use super::simd::{self, vectorized};
use super::threads::pieces;
use super::view::{BLOCK, Line, round};
use super::walk::Walk;
use super::{Cpu, rotation};
use crate::{Array, Binary, Chain, Link, Result, Scalar, Unary};

pub(super) fn chain<T: Float>(
    cpu: &Cpu,
    chain: &Chain,
    inputs: &[Array],
    outs: &[Array],
) -> Result<()> {
    if let Some(factors) = rotation::factors::<T>(chain, inputs, outs) {
        return rotation::rotate::<T>(cpu, factors, &outs[0]);
    }
    let links = &chain.links;
    let sources = Vec::from_iter(inputs.iter().map(|input| Source::of(input, outs)));
    let out_of =
        |index| chain.results.iter().position(|&it| it == index).map(|at| Line::of(&outs[at]));
    let link_outs = Vec::from_iter((0..links.len()).map(out_of));
    let is_operand = |index| links.iter().any(|(link, _)| link.operands().any(|it| it == index));
    let are_operands = Vec::from_iter((0..links.len()).map(is_operand));
    // The next block of the inputs is fetched in so many parts, since the functions read only caches.
    let functions = links.iter().filter(|it| it.0.is_function()).count().max(1);
    let twins = silu_and_its_gradient(chain);
    cpu.threads.split(outs[0].len(), links.len(), |range| {
        let longest = range.len().min(BLOCK);
        let mut scratch = cpu.allocator.scratch::<T>((1 + inputs.len() + links.len()) * longest)?;
        for block in pieces(range, BLOCK) {
            let mut buffers = scratch.chunks_mut(longest).map(|it| &mut it[..block.len()]);
            let slope = buffers.next().expect("there is a buffer for it");
            let read = sources.iter().zip(&mut buffers).map(|(it, to)| it.read(block.clone(), to));
            let loaded: SmallVec<[&[T]; Chain::MOST_INPUTS]> = read.collect();
            let mut values = SmallVec::<[&[T]; Chain::MOST_LINKS]>::new();
            let mut next = pieces(block.end..block.end + BLOCK, BLOCK.div_ceil(functions));
            for ((index, &(link, dtype)), buffer) in links.iter().enumerate().zip(buffers) {
                let out = link_outs[index].map(|line| line.part(block.clone()));
                if let (Link::Input(input), None) = (link, out) {
                    values.push(loaded[input]);
                    continue;
                }
                // SAFETY: threads write disjoint ranges, and `read` has copied what overlaps.
                let direct = out.and_then(|line| unsafe { line.as_mut_slice() });
                let (to_store, value) =
                    (out.filter(|_| direct.is_none()), direct.unwrap_or(buffer));
                if let Some(part) = next.next() {
                    sources.iter().for_each(|it| it.fetch(part.clone()));
                }
                match (link, twins) {
                    (Link::Unary(_, x), Some([silu, _])) if index == silu => {
                        silu_with_slope(values[x], value, slope)
                    }
                    (Link::Binary(_, _, dy), Some([_, gradient])) if index == gradient => {
                        T::binary(Binary::Mul, slope, values[dy], value)
                    }
                    _ => evaluate(link, &loaded, &values, value),
                }
                if let Some(line) = to_store {
                    // SAFETY: as above.
                    unsafe { line.store(value) };
                }
                if are_operands[index] && link.is_function() && dtype.is_float() {
                    round(value, dtype);
                }
                values.push(value);
            }
        }
        Ok(())
    })
}

/// The positions of two such links, which can share their sigmoid. SwiGLU's backward pass has them.
fn silu_and_its_gradient(chain: &Chain) -> Option<[usize; 2]> {
    let mut links = chain.links.iter().map(|it| it.0).enumerate();
    let (silu, x) = links.find_map(|(index, link)| match link {
        Link::Unary(Unary::Silu, x) => Some((index, x)),
        _ => None,
    })?;
    let is_gradient = |link| matches!(link, Link::Binary(Binary::SiluGrad, of, _) if of == x);
    links.find(|it| is_gradient(it.1)).map(|(gradient, _)| [silu, gradient])
}

fn evaluate<T: Functions>(link: Link, inputs: &[&[T]], values: &[&[T]], out: &mut [T]) {
    match link {
        Link::Input(input) => out.copy_from_slice(inputs[input]),
        Link::Constant(number) => out.fill(T::from_scalar(Scalar::Float(number))),
        Link::Cast(x) => out.copy_from_slice(values[x]),
        Link::Unary(op, x) => T::unary(op, values[x], out),
        Link::Binary(op, x, y) => T::binary(op, values[x], values[y], out),
        Link::Select(condition, x, y) => {
            out.copy_from_slice(values[condition]);
            choose(values[x], values[y], out);
        }
    }
}

/// An input. Each has lines of its own, so short ones do not shorten the loops of the functions.
struct Source<'a> {
    array: &'a Array,
    walk: Walk<1>,
    /// All of it, if it is one line.
    whole: Option<Line<'a>>,
    is_overwritten: bool,
}

impl<'a> Source<'a> {
    fn of(array: &'a Array, outs: &[Array]) -> Source<'a> {
        let is_overwritten = outs.iter().any(|out| out.address() == array.address());
        let whole = array.is_contiguous().then(|| Line::of(array));
        Source { array, walk: Walk::new(&array.shape, [&array.strides]), whole, is_overwritten }
    }

    fn fetch(&self, range: Range<usize>) {
        let size = self.array.dtype.size();
        self.whole.inspect(|it| simd::fetch(it.address() + range.start * size, range.len() * size));
    }

    /// The elements at these row-major positions.
    fn read<'b, T: Functions>(&'b self, range: Range<usize>, buffer: &'b mut [T]) -> &'b [T] {
        if let Some(whole) = self.whole.filter(|_| !self.is_overwritten) {
            return whole.part(range).read(buffer);
        }
        let ([stride], mut filled) = (self.walk.strides(), 0);
        vectorized!(self.walk.for_each_inlined(
            range,
            BLOCK,
            #[inline(always)]
            |[offset], len| {
                // SAFETY: the walk stays within the array.
                let line = unsafe { Line::within(self.array, offset, len, stride) };
                match (line.as_slice(), &mut buffer[filled..filled + len]) {
                    (Some(values), to) => simd::copy_short(values, to),
                    (None, to) => line.load(to),
                }
                filled += len;
            }
        ));
        buffer
    }
}
