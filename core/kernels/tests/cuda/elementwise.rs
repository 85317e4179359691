use oarlock_kernels::{Array, Binary, DType, Distribution, Dropout, Scalar, Stream, Unary};

use crate::support::Within::{Exactly, Roundings};
use crate::support::{FLOATS, Layout, edges, pairs, sample, suite};

const SHAPE: [usize; 3] = [3, 5, 37];

#[test]
fn unary_functions() {
    suite(|suite| {
        for (op, dtype) in
            pairs(&Unary::ALL, DType::ALL).into_iter().filter(|(op, x)| op.accepts(*x))
        {
            let what = format!("{op:?} {dtype}");
            suite.check(&format!("{what} edges"), Roundings(8.), |on| edges(on, dtype)?.unary(op));
            for layout in Layout::ALL {
                let case = |on: &_| layout.sample(on, dtype, &SHAPE, 1)?.unary(op);
                suite.check(&format!("{what} {layout:?}"), Roundings(8.), case);
            }
        }
    });
}

#[test]
fn arithmetic() {
    binary_functions(|op| op.result(DType::Bool).is_none());
}

#[test]
fn an_f32_beside_16_bit_floats() {
    suite(|suite| {
        for (op, dtype) in pairs(&[Binary::Sub, Binary::Div], &[DType::F16, DType::BF16]) {
            suite.check_all(&format!("{op:?} {dtype}"), Exactly, |on| {
                let (x, wide) = (sample(on, dtype, &SHAPE, 1)?, sample(on, DType::F32, &[], 2)?);
                Ok([x.clone().binary(op, wide.clone(), &SHAPE, 0)?, wide.binary(op, x, &SHAPE, 0)?])
            });
        }
    });
}

#[test]
fn comparisons() {
    binary_functions(|op| op.result(DType::Bool).is_some());
}

fn binary_functions(is_chosen: fn(&Binary) -> bool) {
    let ops = Vec::from_iter(Binary::ALL.into_iter().filter(is_chosen));
    suite(|suite| {
        for (op, dtype) in pairs(&ops, DType::ALL) {
            let within = match op {
                _ if op.result(dtype).is_none() => continue,
                Binary::Pow | Binary::GeluGrad | Binary::GeluExactGrad | Binary::SiluGrad => {
                    Roundings(16.)
                }
                _ => Exactly,
            };
            suite.check(&format!("{op:?} {dtype} edges"), within, |on| {
                let x = edges(on, dtype)?;
                x.reshape(&[x.len(), 1])?.binary(op, x.clone(), &[x.len(); 2], 7)
            });
            // The first pair works in the place of `x`, and the last in that of `y`.
            for (left, right) in Layout::ALL.into_iter().zip(Layout::ALL.into_iter().rev()) {
                suite.check(&format!("{op:?} {dtype} {left:?} {right:?}"), within, |on| {
                    let y = right.sample(on, dtype, &SHAPE, 2)?;
                    left.sample(on, dtype, &SHAPE, 1)?.binary(op, y, &SHAPE, 8)
                });
            }
        }
        suite.check("a partial pack raises no fault", Exactly, |on| {
            let y = Array::from_slice(on, &[3, -1, 5], &[3])?;
            sample(on, DType::I32, &[3], 1)?.binary(Binary::Rem, y, &[3], 9)
        });
    });
}

#[test]
fn casts() {
    suite(|suite| {
        for (from, to) in pairs(DType::ALL, DType::ALL) {
            suite.check(&format!("{from} to {to} edges"), Exactly, |on| edges(on, from)?.cast(to));
            // The CPU rounds an `f64` to 16 bits at once, and a GPU by way of `f32`.
            let within = if from == DType::F64 && to.size() == 2 { Roundings(0.) } else { Exactly };
            for layout in Layout::ALL {
                let case = |on: &_| layout.sample(on, from, &SHAPE, 1)?.cast(to);
                suite.check(&format!("{from} to {to} {layout:?}"), within, case);
            }
        }
    });
}

#[test]
fn copies_fills_and_selections() {
    let shapes: [&[usize]; 5] = [&[], &[1], &[2, 3, 64], &[4099], &[2, 3, 2, 2, 3, 2, 2, 3]];
    suite(|suite| {
        for (&dtype, shape) in DType::ALL.iter().flat_map(|dtype| shapes.map(|x| (dtype, x))) {
            let what = format!("{dtype}{shape:?}");
            let full = |on: &_| Array::full(on, dtype, shape, Scalar::Float(-3.5));
            suite.check(&format!("full {what}"), Exactly, full);
            for layout in Layout::ALL {
                let x = |on: &_| layout.sample(on, dtype, shape, 1);
                for dim in 0..shape.len() {
                    let what = format!("flip {dim} {what} {layout:?}");
                    suite.check(&what, Exactly, |on| x(on)?.flip(dim));
                }
                suite.check(&format!("write {what} {layout:?}"), Exactly, |on| {
                    let larger: Vec<_> = shape.iter().map(|size| size + 1).collect();
                    let ranges: Vec<_> = larger.iter().map(|&size| 1..size).collect();
                    sample(on, dtype, &larger, 2)?.write(&ranges, &x(on)?)
                });
                suite.check(&format!("select {what} {layout:?}"), Exactly, |on| {
                    let condition = layout.sample(on, DType::Bool, shape, 3)?;
                    condition.select(&x(on)?, &sample(on, dtype, shape, 4)?, shape)
                });
            }
        }
        suite.check("iota", Exactly, |on| Array::iota(on, 1 << 40..(1 << 40) + 1031));
    });
}

#[test]
fn random_numbers() {
    let boxes: [(&[usize], &[usize], u64); 5] = [
        (&[], &[], 3),
        (&[1031], &[1], 0),
        (&SHAPE, &[1001, 41, 1], (1 << 35) + 2),
        (&[9, 1], &[7, 1], 1),
        (&[2; 7], &[729, 243, 81, 27, 9, 3, 1], 5),
    ];
    suite(|suite| {
        for (shape, strides, origin) in boxes {
            let stream = Stream { key: 0xdead_beef_0123_4567, origin, strides: strides.into() };
            for kind in [Distribution::Bits, Distribution::Uniform, Distribution::Normal] {
                let within = if kind == Distribution::Normal { Roundings(16.) } else { Exactly };
                let case = |on: &_| Array::random(on, kind, &stream, shape);
                suite.check(&format!("{kind:?} {shape:?}"), within, case);
            }
            let dropout = Dropout { probability: 0.3, stream };
            for dtype in FLOATS {
                let case = |on: &_| sample(on, dtype, shape, 1)?.dropout(&dropout);
                suite.check(&format!("dropout {dtype}{shape:?}"), Exactly, case);
            }
        }
    });
}
