use oarlock_kernels::{Array, DType, Device, Element, Result, Scalar, bf16, with_element};

use crate::support::*;

fn counting(device: &Device, shape: &[usize]) -> Array {
    Array::iota(device, 0..shape.iter().product()).unwrap().reshape(shape).unwrap()
}

#[track_caller]
fn assert_holds(array: Result<Array>, expected: &[i64]) {
    assert_eq!(array.unwrap().to_vec::<i64>().unwrap(), expected);
}

#[test]
fn views_pick_the_right_elements() {
    let x = counting(&cpu(), &[2, 3]);
    assert_holds(x.narrow(1, 1..3), &[1, 2, 4, 5]);
    assert_holds(x.narrow(0, 2..2), &[]);
    assert_holds(x.region(&[1..2, 0..2]), &[3, 4]);
    assert_holds(x.step_by(1, 2), &[0, 2, 3, 5]);
    assert_holds(x.step_by(1, usize::MAX), &[0, 3]);
    assert_holds(x.permute(&[1, 0]), &[0, 3, 1, 4, 2, 5]);
    assert_holds(x.flip(1), &[2, 1, 0, 5, 4, 3]);
    assert_holds(x.permute(&[1, 0]).unwrap().flip(1), &[3, 0, 4, 1, 5, 2]);
    assert_holds(x.narrow(1, 2..3).unwrap().broadcast_to(&[2, 2, 2]), &[2, 2, 5, 5, 2, 2, 5, 5]);
    assert_holds(Array::iota(x.device(), 5..8), &[5, 6, 7]);
}

#[test]
fn bad_views_are_errors() {
    let x = counting(&cpu(), &[2, 3]);
    let huge = 1 << 40;
    let empty = x.narrow(0, 0..0).unwrap();
    let attempts = [
        x.narrow(1, 2..4),
        x.narrow(2, 0..0),
        x.step_by(0, 0),
        x.permute(&[0, 0]),
        x.broadcast_to(&[4, 3]),
        x.broadcast_to(&[huge, huge, 2, 3]),
        x.reshape(&[4]),
        empty.reshape(&[0, huge, huge]),
        x.flip(2),
        Array::from_slice(x.device(), &[1.0f32], &[2]),
        Array::scratch(x.device(), DType::F32, &[huge, huge]),
    ];
    for (number, attempt) in attempts.iter().enumerate() {
        assert!(attempt.is_err(), "attempt {number} gave {attempt:?}");
    }
}

#[test]
fn reshape_keeps_the_order_and_copies_only_if_it_must() {
    let targets: [&[usize]; 6] = [&[72], &[12, 6], &[4, 18], &[2, 2, 3, 1, 6], &[6, 4, 3], &[8, 9]];
    for x in layouts(&cpu(), DType::F32, &[4, 3, 6], 1) {
        for shape in targets {
            assert_eq!(values(&x.reshape(shape).unwrap()), values(&x));
        }
        assert_eq!(x.reshape(&[2, 2, 3, 1, 3, 2]).unwrap().address(), x.address());
    }
    let padded = counting(&cpu(), &[4, 3, 8]).narrow(2, 0..6).unwrap();
    assert_eq!(padded.reshape(&[12, 6]).unwrap().address(), padded.address());
}

#[test]
fn transposing_copies_move_every_element() {
    let shape = [37, 45, 131];
    let orders = [[0, 2, 1], [2, 1, 0], [2, 0, 1], [1, 0, 2]];
    for (device, order) in on_devices(&orders) {
        let view = counting(&device, &shape).permute(&order).unwrap();
        let strides = order.map(|dim| [45 * 131, 131, 1][dim]);
        let offset =
            |index: Vec<usize>| index.iter().zip(strides).map(|(i, s)| i * s).sum::<usize>();
        let expected: Vec<i64> = indices(view.shape()).map(|index| offset(index) as i64).collect();
        assert_holds(view.contiguous(), &expected);
        assert_holds(view.cast(DType::F32), &expected);
    }
}

#[test]
fn casts_and_fills_convert_as_scalars_do() {
    let numbers = [0.0, -0.0, 1.0, -1.75, 300.5, -7e4, 3e9, 1e30, f64::INFINITY, f64::NAN];
    let device = cpu();
    for (&from, &to) in DType::ALL.iter().flat_map(|a| DType::ALL.iter().map(move |b| (a, b))) {
        with_element!(from, From => with_element!(to, To => {
            let source = numbers.map(|x| From::from_scalar(Scalar::Float(x)));
            let expected = source.map(|x| To::from_scalar(x.to_scalar()));
            let x = Array::from_slice(&device, &source, &[numbers.len()]).unwrap();
            assert_eq!(format!("{:?}", x.to_vec::<To>().unwrap()), format!("{expected:?}"));
            let filled = Array::full(&device, to, &[3], source[4].to_scalar()).unwrap();
            assert_eq!(filled.to_vec::<To>().unwrap(), [expected[4]; 3]);
        }));
    }
    let just_past_a_tie = Array::from_slice(&device, &[f32::from_bits(0x3F80_8001)], &[]).unwrap();
    assert_eq!(just_past_a_tie.to_vec::<bf16>().unwrap(), [bf16::from_bits(0x3F81)]);
    for (device, dtype) in on_devices(DType::ALL) {
        let ones = Array::full(&device, dtype, &[200_001], Scalar::Int(1)).unwrap();
        assert!(values(&ones).iter().all(|&x| x == 1.0));
    }
}

#[test]
fn writes_leave_other_handles_alone() {
    let x = counting(&cpu(), &[2, 3]);
    let nine = Array::from_slice(x.device(), &[9i64], &[]).unwrap();
    assert_holds(x.clone().write(&[0..2, 1..2], &nine), &[0, 9, 2, 3, 9, 5]);
    let own_row = x.narrow(0, 1..2).unwrap();
    assert_holds(x.clone().write(&[0..1, 0..3], &own_row), &[3, 4, 5, 3, 4, 5]);
    assert_holds(own_row.compact(), &[3, 4, 5]);
    assert!(x.clone().host_bytes_mut().is_err());
    let address = x.address();
    let written = x.write(&[1..2, 0..2], &nine).unwrap();
    assert_eq!(written.address(), address);
    assert_holds(Ok(written), &[0, 1, 2, 9, 9, 5]);
}
