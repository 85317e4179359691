//! A chain of elementwise functions, a block at a time, so that its values stay in the cache.

use super::Cpu;
use super::elementwise::{Functions, operand};
use super::view::{BLOCK, Block, round};
use super::walk::for_each_line;
use crate::{Array, Chain, Link, Result, Scalar};

pub(super) fn chain<T: Functions>(
    cpu: &Cpu,
    chain: &Chain,
    inputs: &[Array],
    out: &Array,
) -> Result<()> {
    let (links, dtype) = (&chain.0, out.dtype);
    let arrays: [&Array; Chain::MOST_INPUTS + 1] =
        std::array::from_fn(|it| inputs.get(it).unwrap_or(out));
    cpu.threads.split(out.len(), links.len(), |range| {
        let longest = range.len().min(BLOCK);
        let start = |link: &Link| match *link {
            Link::Input(_) => Vec::new(),
            Link::Constant(number) => vec![T::from_scalar(Scalar::Float(number)); longest],
            Link::Unary(..) | Link::Binary(..) => vec![T::ZERO; longest],
        };
        let mut values = Vec::from_iter(links.iter().map(start));
        let mut blocks: [Block<T>; Chain::MOST_INPUTS] = std::array::from_fn(|_| Block::new());
        let mut out_block = Block::new();
        for_each_line(arrays, range, BLOCK, |[lines @ .., out]| {
            let mut loaded: [&[T]; Chain::MOST_INPUTS] = Default::default();
            for ((loaded, block), &line) in
                loaded.iter_mut().zip(&mut blocks).zip(&lines[..inputs.len()])
            {
                *loaded = operand(line, out, block);
            }
            let len = out.len();
            let evaluate = |link: Link, earlier: &[Vec<T>], to: &mut [T]| {
                let value = |index: usize| match links[index] {
                    Link::Input(input) => loaded[input],
                    _ => &earlier[index][..len],
                };
                match link {
                    Link::Unary(op, x) => T::unary(op, value(x), to),
                    Link::Binary(op, x, y) => T::binary(op, value(x), value(y), to),
                    Link::Input(input) => to.copy_from_slice(loaded[input]),
                    Link::Constant(number) => to.fill(T::from_scalar(Scalar::Float(number))),
                }
            };
            let last = links.len() - 1;
            for (index, &link) in links[..last].iter().enumerate() {
                if let Link::Unary(..) | Link::Binary(..) = link {
                    let (earlier, rest) = values.split_at_mut(index);
                    evaluate(link, earlier, &mut rest[0][..len]);
                    round(&mut rest[0][..len], dtype);
                }
            }
            // SAFETY: threads write disjoint ranges, and `operand` has copied what overlaps.
            unsafe { out.write(out_block.first(len), |out| evaluate(links[last], &values, out)) };
        });
        Ok(())
    })
}
