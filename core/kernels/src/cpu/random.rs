//! Random arrays and dropout.

use std::ops::Range;

use super::number::Number;
use super::simd::vectorized;
use super::view::{BLOCK, Block, Line};
use super::walk::Walk;
use super::{Cpu, math};
use crate::array::Strides;
use crate::{Array, Distribution, Dropout, Result, Stream, philox};

/// Words in a Philox block.
const WORDS: usize = 4;
/// The longest line whose Philox blocks fit a [`Block`], wherever it starts.
pub(super) const LONGEST: usize = BLOCK - 2 * WORDS;
/// A random word costs about as much as this many cheap element operations.
const WORK: usize = 4;

pub(super) fn random(
    cpu: &Cpu,
    distribution: Distribution,
    stream: &Stream,
    out: &Array,
) -> Result<()> {
    cpu.threads.split(out.len(), WORK, |range| {
        let (mut block, mut floats) = (Block::new(), Block::<f32>::new());
        let mut integers = Block::<i64>::new();
        for_each_run(stream, out, range, &mut |position, run| {
            let (words, wanted) = generate(stream.key, position, run.len(), &mut block);
            let out = Line::of(out).part(run);
            if distribution == Distribution::Bits {
                let values = integers.first(words.len());
                values.iter_mut().zip(words).for_each(|(value, &word)| *value = word.into());
                // SAFETY: threads write disjoint ranges of `out`.
                return unsafe { out.store(&values[wanted]) };
            }
            let values = floats.first(words.len());
            vectorized!(values.iter_mut().zip(words).for_each(|(x, &word)| *x = uniform(word)));
            if distribution == Distribution::Normal {
                vectorized!(for pair in values.as_chunks_mut::<2>().0 {
                    let radius = (-2.0 * math::ln(pair[0] + uniform(1 << 8))).sqrt();
                    let [cos, sin] = math::cos_sin(pair[1]);
                    *pair = [radius * cos, radius * sin];
                });
            }
            // SAFETY: threads write disjoint ranges of `out`.
            unsafe { out.store(&values[wanted]) };
        });
        Ok(())
    })
}

pub(super) fn dropout<T: Number>(
    cpu: &Cpu,
    dropout: &Dropout,
    x: &Array,
    out: &Array,
) -> Result<()> {
    let (threshold, scale) = (dropout.threshold(), T::of(dropout.scale()));
    cpu.threads.split(out.len(), WORK, |range| {
        let (mut block, mut x_block, mut out_block) = (Block::new(), Block::new(), Block::new());
        for_each_run(&dropout.stream, out, range, &mut |position, run| {
            let words = words(dropout.stream.key, position, run.len(), &mut block);
            let x: &[T] = Line::of(x).part(run.clone()).read(x_block.first(words.len()));
            let mask = |out: &mut [T]| {
                vectorized!(for ((out, &x), &word) in out.iter_mut().zip(x).zip(words) {
                    let kept = x.times(scale);
                    *out = if word < threshold { T::ZERO } else { kept };
                });
            };
            // SAFETY: threads write disjoint ranges of `out`.
            unsafe { Line::of(out).part(run).write(out_block.first(words.len()), mask) };
        });
        Ok(())
    })
}

/// The words of up to [`LONGEST`] consecutive positions.
pub(super) fn words(key: u64, position: u64, len: usize, block: &mut Block<u32>) -> &[u32] {
    let (words, wanted) = generate(key, position, len, block);
    &words[wanted]
}

/// The words of the whole Philox blocks around consecutive positions, and where those are.
fn generate(key: u64, position: u64, len: usize, block: &mut Block<u32>) -> (&[u32], Range<usize>) {
    let (first, skipped) = (position / WORDS as u64, position as usize % WORDS);
    let words = block.first((skipped + len).next_multiple_of(WORDS));
    let blocks = words.as_chunks_mut::<WORDS>().0;
    let done = cfg_select! {
        target_arch = "x86_64" => match super::x86::available() {
            // SAFETY: the processor has AVX2.
            true => unsafe { super::x86::philox_blocks(key, first, blocks) },
            false => 0,
        },
        _ => 0,
    };
    for (words, block) in blocks[done..].iter_mut().zip(first + done as u64..) {
        *words = philox(key, block);
    }
    (words, skipped..skipped + len)
}

#[inline(always)]
fn uniform(word: u32) -> f32 {
    (word >> 8) as i32 as f32 / (1 << 24) as f32
}

/// Cuts a range of a contiguous array into runs of consecutive positions in the stream, and
/// calls `visit` with the first position of each.
fn for_each_run(
    stream: &Stream,
    array: &Array,
    range: Range<usize>,
    visit: &mut dyn FnMut(u64, Range<usize>),
) {
    let strides: Strides = stream.strides.iter().map(|&stride| stride as isize).collect();
    let walk = Walk::new(&array.shape, [&strides]);
    let longest = if walk.strides() == [1] { LONGEST } else { 1 };
    let mut start = range.start;
    walk.for_each(range, longest, &mut |[offset], len| {
        visit(stream.origin.wrapping_add(offset as u64), start..start + len);
        start += len;
    });
}
