use oarlock_kernels::{AdamW, Binary, Chain, DType, Link, Norm, Unary};

use crate::support::Within::{Exactly, Roundings};
use crate::support::{FLOATS, FUSABLE, Layout, array, edges, pairs, sample, suite};

#[test]
fn norms() {
    // Parts of a warp, several warps, several packs for each thread, and too many for registers.
    let shapes = [
        [3, 1],
        [70, 5],
        [37, 100],
        [21, 64],
        [9, 2048],
        [11, 1031],
        [5, 3000],
        [7, 8203],
        [3300, 768],
    ];
    suite(|suite| {
        for (dtype, shape) in pairs(&FUSABLE, &shapes) {
            for centered in [true, false] {
                let (norm, what) =
                    (Norm { centered, eps: 1e-3 }, format!("{dtype}{shape:?} {centered}"));
                let layout = if centered { Layout::Contiguous } else { Layout::Unaligned };
                let weight = |on: &_| layout.sample(on, dtype, &shape[1..], 2);
                suite.check(&format!("norm {what}"), Roundings(16.), |on| {
                    let bias = sample(on, dtype, &shape[1..], 3)?;
                    sample(on, dtype, &shape, 1)?.norm(
                        norm,
                        &weight(on)?,
                        centered.then_some(&bias),
                    )
                });
                suite.check_all(
                    &format!("norm_grad {what}"),
                    Roundings(64. + shape[0] as f64),
                    |on| {
                        let dy = sample(on, dtype, &shape, 4)?;
                        sample(on, dtype, &shape, 1)?.norm_grad(norm, &weight(on)?, &dy)
                    },
                );
            }
        }
    });
}

#[test]
fn cross_entropy_gradient() {
    suite(|suite| {
        for ((dtype, classes), layout) in pairs(&pairs(&FUSABLE, &[1, 37, 2053]), &Layout::ALL) {
            for in_place in [true, false] {
                let what = format!("{dtype} {classes} {layout:?} in place {in_place}");
                suite.check(&what, Roundings(8.), |on| {
                    let logits = layout.sample(on, dtype, &[6, classes], 1)?;
                    let _shared = (!in_place).then(|| logits.clone());
                    let labels = [5, 4, 4 + classes as i64, 14, -100, 5 + (1 << 32)];
                    let labels = array(on, DType::I64, &[6], |row| labels[row])?;
                    let (normalizers, scales) =
                        (logits.normalizers()?, sample(on, DType::F32, &[6], 3)?);
                    logits.cross_entropy_grad(5, &labels, &normalizers, &scales)
                });
            }
        }
    });
}

#[test]
fn adamw() {
    suite(|suite| {
        for (count, step) in pairs(&[1, 768, 4099], &[1, 50]) {
            let adamw = AdamW { lr: 0.1, betas: [0.9, 0.95], eps: 1e-2, weight_decay: 0.2 };
            suite.check_all(&format!("{count} elements, step {step}"), Roundings(8.), |on| {
                let floats = |seed| sample(on, DType::F32, &[count], seed);
                let grad = Layout::Unaligned.sample(on, DType::F32, &[count], 1)?;
                let state = [floats(2)?, floats(3)?, floats(4)?.unary(Unary::Abs)?];
                grad.adamw(
                    &adamw,
                    &sample(on, DType::F32, &[], 5)?,
                    &array(on, DType::I64, &[], |_| step)?,
                    state,
                )
            });
        }
    });
}

#[test]
fn adamw_with_a_scale_of_nan() {
    let adamw = AdamW { lr: 0.1, betas: [0.9, 0.95], eps: 1e-2, weight_decay: 0.2 };
    suite(|suite| {
        suite.check_all("nothing changes", Exactly, |on| {
            let floats = |seed| sample(on, DType::F32, &[4099], seed);
            let state = [floats(2)?, floats(3)?, floats(4)?];
            floats(1)?.adamw(
                &adamw,
                &array(on, DType::F32, &[], |_| f64::NAN)?,
                &array(on, DType::I64, &[], |_| 1)?,
                state,
            )
        });
    });
}

#[test]
fn chains() {
    use Link::{Constant, Input};
    // max(tanh(x0 * x1 - 0.3), gelu(x2)) + x3 / 3
    let chain = Chain(vec![
        Input(0),
        Input(1),
        Link::Binary(Binary::Mul, 0, 1),
        Constant(-0.3),
        Link::Binary(Binary::Add, 2, 3),
        Link::Unary(Unary::Tanh, 4),
        Input(2),
        Link::Unary(Unary::Gelu, 6),
        Link::Binary(Binary::Maximum, 5, 7),
        Input(3),
        Constant(3.),
        Link::Binary(Binary::Div, 9, 10),
        Link::Binary(Binary::Add, 8, 11),
    ]);
    suite(|suite| {
        for dtype in FLOATS {
            for (layout, in_place) in pairs(&Layout::ALL, &[true, false]) {
                let what = format!("{dtype} {layout:?} in place {in_place}");
                suite.check(&what, Roundings(16.), |on| {
                    let shape = [5, 67];
                    let whole = sample(on, dtype, &shape, 1)?;
                    let _shared = (!in_place).then(|| whole.clone());
                    let [row, number] = [&shape[1..], &[]].map(|it| sample(on, dtype, it, 2));
                    let inputs = vec![row?, whole, layout.sample(on, dtype, &shape, 3)?, number?];
                    chain.evaluate(inputs, &shape)
                });
            }
            suite.check(&format!("{dtype} edges"), Roundings(16.), |on| {
                let (x, one) = (edges(on, dtype)?, array(on, dtype, &[], |_| 1.)?);
                chain.evaluate(vec![x.clone(), one.clone(), one, x.clone()], x.shape())
            });
        }
    });
}
