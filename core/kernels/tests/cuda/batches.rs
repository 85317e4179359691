//! Launches that work on many arrays, of which there are more than one launch has room for.

use oarlock_kernels::{AdamW, Array, DType, Device, Patch, Result, Unary, Update};

use crate::support::Within::{Exactly, Roundings};
use crate::support::{Layout, array, sample, suite};

/// Empty, short, ragged, and of several blocks.
fn lengths(count: usize) -> impl Iterator<Item = usize> {
    [5, 0, 1, 768, 2051, 64].into_iter().cycle().take(count)
}

#[test]
fn casts() {
    suite(|suite| {
        for (from, to) in [(DType::F32, DType::BF16), (DType::F16, DType::F32)] {
            suite.check(&format!("{from} to {to}"), Exactly, |on| {
                let cast = |(seed, len): (usize, usize)| {
                    Ok((Layout::ALL[seed % 4].sample(on, from, &[3, len], seed as u64)?, to))
                };
                let casts = lengths(130).enumerate().map(cast).collect::<Result<Vec<_>>>()?;
                Array::pack(&Array::cast_all(&casts)?)
            });
        }
    });
}

#[test]
fn patches() {
    suite(|suite| {
        for dtype in [DType::Bool, DType::BF16, DType::I64] {
            suite.check(dtype.name(), Exactly, |on| {
                let patch = |columns: std::ops::Range<usize>, step: usize, layout: Layout| {
                    let source =
                        layout.sample(on, dtype, &[2, 7, columns.len().div_ceil(step)], 2)?;
                    Ok(Patch {
                        ranges: vec![0..2, 0..7, columns],
                        steps: [1, 1, step][..].into(),
                        source,
                    })
                };
                let [plain, other] = [Layout::Contiguous, Layout::Unaligned];
                let patches = [
                    patch(0..64, 1, plain),
                    patch(64..65, 1, plain),
                    patch(66..99, 1, other),
                    patch(99..120, 2, plain),
                ];
                sample(on, dtype, &[2, 7, 128], 1)?
                    .write_all(&patches.into_iter().collect::<Result<Vec<_>>>()?)
            });
        }
    });
}

#[test]
fn sums_of_squares() {
    suite(|suite| {
        // The CPU sums each block in `f32`.
        suite.check("many arrays", Roundings(4.), |on| {
            let plain = lengths(160)
                .chain([70_001])
                .zip(0..)
                .map(|(len, seed)| sample(on, DType::F32, &[len], seed));
            let others = [
                sample(on, DType::BF16, &[9], 1),
                sample(on, DType::F32, &[3, 4], 2)?.permute(&[1, 0]),
            ];
            Array::sum_of_squares(&plain.chain(others).collect::<Result<Vec<_>>>()?)?
                .cast(DType::F32)
        });
    });
}

fn updated(on: &Device, scale: impl Fn(u64) -> f64) -> Result<Array> {
    let update = |(len, index): (usize, u64)| {
        let floats = |seed| sample(on, DType::F32, &[len], 5 * index + seed);
        let weight_decay = (index % 3) as f64 / 10.;
        Ok(Update {
            step: AdamW { lr: 0.1, betas: [0.9, 0.95], eps: 1e-2, weight_decay },
            gradient: Layout::Unaligned.sample(on, DType::F32, &[len], index)?,
            scale: array(on, DType::F32, &[], |_| scale(index))?,
            count: array(on, DType::I64, &[], |_| 1 + index as i64)?,
            state: [floats(2)?, floats(3)?, floats(4)?.unary(Unary::Abs)?],
        })
    };
    let updates = lengths(50).zip(0..).map(update).collect::<Result<_>>()?;
    Array::pack(Update::apply(updates)?.as_flattened())
}

#[test]
fn adamw() {
    suite(|suite| {
        suite.check("each with its own settings", Roundings(8.), |on| {
            updated(on, |it| it as f64 / 40.)
        });
        suite.check("a scale of NaN changes nothing", Exactly, |on| updated(on, |_| f64::NAN));
    });
}
