use oarlock_kernels::{Binary, Chain, DType, Dropout, Link, Norm, Stream, Unary, Window};

use crate::support::Within::Roundings;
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
                let of_parameters = if dtype == DType::BF16 { DType::F32 } else { dtype };
                let weight = |on: &_| layout.sample(on, of_parameters, &shape[1..], 2);
                suite.check(&format!("norm {what}"), Roundings(16.), |on| {
                    let bias = sample(on, of_parameters, &shape[1..], 3)?;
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
                        sample(on, dtype, &shape, 1)?.norm_grad(norm, &weight(on)?, &dy, None)
                    },
                );
            }
        }
    });
}

#[test]
fn norms_within_a_residual_stream() {
    let (norm, shapes) =
        (Norm { centered: true, eps: 1e-3 }, [[2, 3, 5], [3, 4, 768], [1, 2, 8203]]);
    // A box of a larger tensor, whose rows start anywhere in a block of random words.
    let stream = Stream { key: 7, origin: (1 << 33) + 3, strides: [9 * 8211, 8211, 1][..].into() };
    let dropout = Dropout { probability: 0.3, stream };
    suite(|suite| {
        for ((dtype, shape), is_shared) in pairs(&pairs(&FUSABLE, &shapes), &[true, false]) {
            let what = format!("{dtype}{shape:?}, shared {is_shared}");
            let inputs = |on: &_| [1, 2, 3].map(|seed| sample(on, dtype, &shape, seed).unwrap());
            for dropout in [None, Some(&dropout)] {
                suite.check_all(&format!("{what}, {dropout:?}"), Roundings(16.), |on| {
                    let ([x, branch, _], weight) = (inputs(on), sample(on, dtype, &shape[2..], 4)?);
                    let _shared = is_shared.then(|| branch.clone());
                    x.residual_norm((branch, dropout), norm, &weight, Some(&weight))
                });
            }
            // The sum must be that of the two kernels on the same device.
            suite.check(&format!("gradient of {what}"), Roundings(0.), |on| {
                let ([x, dy, addend], weight) = (inputs(on), sample(on, dtype, &shape[2..], 4)?);
                let [alone, ..] = x.norm_grad(norm, &weight, &dy, None)?;
                let apart = alone.binary(Binary::Add, addend.clone(), &shape, 0)?;
                let _shared = is_shared.then(|| addend.clone());
                let [fused, ..] = x.norm_grad(norm, &weight, &dy, Some(addend))?;
                fused.binary(Binary::Eq, apart, &shape, 0)
            });
        }
    });
}

#[test]
fn chains_with_several_results() {
    use Link::{Cast, Input, Select};
    let [narrow, wide] = [DType::BF16, DType::F32];
    let links = vec![
        (Input(0), narrow),
        (Input(1), narrow),
        (Link::Binary(Binary::Mul, 0, 1), narrow),
        (Link::Binary(Binary::Lt, 2, 0), DType::Bool),
        (Cast(2), wide),
        (Input(2), wide),
        (Select(3, 4, 5), wide),
        (Link::Binary(Binary::SiluGrad, 2, 1), narrow),
    ];
    let chain = Chain { links, results: vec![7, 3, 2, 6], swapped: vec![1, 2] };
    suite(|suite| {
        for (shape, layout) in pairs(&[[2, 3, 2], [3, 5, 22], [4, 3, 64]], &Layout::ALL) {
            suite.check_all::<4>(&format!("{shape:?} {layout:?}"), Roundings(16.), |on| {
                let x =
                    sample(on, narrow, &[shape[1], shape[0], shape[2]], 1)?.permute(&[1, 0, 2])?;
                let inputs = vec![
                    x,
                    layout.sample(on, narrow, &shape, 2)?,
                    sample(on, wide, &shape[2..], 3)?,
                ];
                Ok(chain.evaluate(inputs, &shape)?.try_into().expect("there are four results"))
            });
        }
    });
}

#[test]
fn cross_entropies() {
    let cases = pairs(&pairs(&FLOATS, &[0, 1, 37]), &Layout::ALL);
    suite(|suite| {
        for (((dtype, held), layout), last) in pairs(&cases, &[0, -1, 50]) {
            suite.check(&format!("{dtype} {held} {layout:?} {last}"), Roundings(4.), |on| {
                let labels = array(on, DType::I64, &[6], |row| {
                    [5, 4, 4 + held as i64, 49, -100, last][row]
                })?;
                let (window, normalizers) = (
                    Window { start: 5, total: 50, tag: 3 },
                    sample(on, dtype.widened(), &[6, 2], 2)?,
                );
                layout.sample(on, dtype, &[6, held], 1)?.cross_entropies(
                    (window, -100),
                    &labels,
                    &normalizers,
                )
            });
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
fn chains() {
    use Link::{Constant, Input};
    // max(tanh(x0 * x1 - 0.3), gelu(x2)) + x3 / 3
    let links = [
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
    ];
    suite(|suite| {
        for dtype in FLOATS {
            let chain = Chain {
                links: links.map(|it| (it, dtype)).into(),
                results: vec![12],
                swapped: Vec::new(),
            };
            for (layout, in_place) in pairs(&Layout::ALL, &[true, false]) {
                let what = format!("{dtype} {layout:?} in place {in_place}");
                suite.check(&what, Roundings(16.), |on| {
                    let shape = [5, 67];
                    let whole = sample(on, dtype, &shape, 1)?;
                    let _shared = (!in_place).then(|| whole.clone());
                    let [row, number] = [&shape[1..], &[]].map(|it| sample(on, dtype, it, 2));
                    let inputs = vec![row?, whole, layout.sample(on, dtype, &shape, 3)?, number?];
                    Ok(chain.evaluate(inputs, &shape)?.remove(0))
                });
            }
            suite.check(&format!("{dtype} edges"), Roundings(16.), |on| {
                let (x, one) = (edges(on, dtype)?, array(on, dtype, &[], |_| 1.)?);
                Ok(chain
                    .evaluate(vec![x.clone(), one.clone(), one, x.clone()], x.shape())?
                    .remove(0))
            });
        }
    });
}
