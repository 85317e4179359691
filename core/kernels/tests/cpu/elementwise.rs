use oarlock_kernels::Binary::{self, *};
use oarlock_kernels::Unary::{self, *};
use oarlock_kernels::{Array, DType, Fault};

use crate::support::*;

const SHAPES: [&[usize]; 4] = [&[], &[3, 0], &[3, 5, 7], &[1031]];

fn gelu_argument(x: f64) -> f64 {
    (2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3))
}

fn normal_cdf(x: f64) -> f64 {
    0.5 * (1.0 + libm::erf(x / 2f64.sqrt()))
}

fn unary(op: Unary, x: f64) -> f64 {
    match op {
        Sign => f64::from(x > 0.0) - f64::from(x < 0.0),
        SignedZero => 0f64.copysign(x),
        _ if x.is_nan() => x,
        Neg => -x,
        Abs => x.abs(),
        Relu => x.max(0.0),
        Floor => x.floor(),
        Log1p => x.ln_1p(),
        GeluExact => x * normal_cdf(x),
        Erf => libm::erf(x),
        Softplus if x > 20.0 => x,
        Softplus => x.exp().ln_1p(),
        Exp => x.exp(),
        Log => x.ln(),
        Sqrt => x.sqrt(),
        Rsqrt => x.sqrt().recip(),
        Tanh => x.tanh(),
        Sigmoid => 1.0 / (1.0 + (-x).exp()),
        Gelu => 0.5 * x * (1.0 + gelu_argument(x).tanh()),
        Silu => x / (1.0 + (-x).exp()),
        Sin => x.sin(),
        Cos => x.cos(),
        Not => 1.0 - x,
    }
}

fn binary(op: Binary, x: f64, y: f64) -> f64 {
    match op {
        Add => x + y,
        Sub => x - y,
        Mul | And => x * y,
        Div => x / y,
        Pow => x.powf(y),
        Maximum | Minimum if x.is_nan() || y.is_nan() => f64::NAN,
        Maximum | Or => x.max(y),
        Minimum => x.min(y),
        FloorDiv | Rem if y == 0.0 => 0.0,
        FloorDiv => (x / y).floor(),
        Rem => x - (x / y).floor() * y,
        GeluGrad if x.is_infinite() => f64::from(x > 0.0) * y,
        GeluGrad => {
            let tanh = gelu_argument(x).tanh();
            let inner = (2.0 / std::f64::consts::PI).sqrt() * (1.0 + 3.0 * 0.044715 * x * x);
            0.5 * (1.0 + tanh + x * (1.0 - tanh * tanh) * inner) * y
        }
        GeluExactGrad => {
            (normal_cdf(x) + x * (-x * x / 2.0).exp() / std::f64::consts::TAU.sqrt()) * y
        }
        Lt => (x < y).into(),
        Le => (x <= y).into(),
        Gt => (x > y).into(),
        Ge => (x >= y).into(),
        Eq => (x == y).into(),
        Ne => (x != y).into(),
        SiluGrad => y * (1.0 + x / (1.0 + x.exp())) / (1.0 + (-x).exp()),
    }
}

#[track_caller]
fn check_unary(op: Unary, x: Array) {
    let expected: Vec<f64> = values(&x).iter().map(|&x| unary(op, x)).collect();
    assert_close(&x.unary(op).unwrap(), &expected, 4.0, &format!("{op:?}"));
}

#[track_caller]
fn check_binary(op: Binary, x: Array, y: Array) {
    let expected: Vec<f64> =
        values(&x).iter().zip(values(&y)).map(|(&x, y)| binary(op, x, y)).collect();
    let shape = x.shape().to_vec();
    assert_close(&x.binary(op, y, &shape, 0).unwrap(), &expected, 8.0, &format!("{op:?}"));
}

#[test]
fn every_function_matches_on_every_dtype_and_layout() {
    let device = cpu();
    for (&dtype, shape) in DType::ALL.iter().flat_map(|dtype| SHAPES.map(|shape| (dtype, shape))) {
        let operands = |seed| layouts(&device, dtype, shape, seed);
        for op in Unary::ALL {
            assert_eq!(operands(1).remove(0).unary(op).is_ok(), op.accepts(dtype));
            if op.accepts(dtype) {
                operands(1).into_iter().for_each(|x| check_unary(op, x));
            }
        }
        for op in Binary::ALL.into_iter().filter(|op| op.result(dtype).is_some()) {
            for (x, y) in operands(1).into_iter().zip(operands(2).into_iter().rev()) {
                check_binary(op, x, y);
            }
        }
        let conditions = layouts(&device, DType::Bool, shape, 3);
        for ((condition, x), y) in conditions.iter().zip(operands(1)).zip(operands(2)) {
            let choices = values(&x).into_iter().zip(values(&y)).zip(values(condition));
            let expected: Vec<f64> =
                choices.map(|((x, y), c)| if c == 1.0 { x } else { y }).collect();
            assert_eq!(values(&condition.select(&x, &y, shape).unwrap()), expected);
        }
    }
}

#[test]
fn threads_cover_every_element() {
    for (device, dtype) in on_devices(&[DType::F32, DType::BF16]) {
        let operands = layouts(&device, dtype, &[7, 29, 991], 1);
        check_unary(Gelu, operands[1].clone());
        check_binary(Sub, operands[3].clone(), operands[5].clone());
    }
}

#[test]
fn special_values_behave_as_in_f64() {
    let special = [0.0, -0.0, 1.0, -1.0, 1e-40, 88.5, 89.0, -104.0, 1e30, -1e30, f64::NAN];
    let special = [&special[..], &[f64::INFINITY, f64::NEG_INFINITY]].concat();
    let n = special.len();
    for dtype in [DType::F32, DType::F64] {
        let x = array(&cpu(), dtype, &special, &[n]).broadcast_to(&[n, n]).unwrap();
        let x = x.contiguous().unwrap();
        for op in Unary::ALL.into_iter().filter(|op| op.accepts(dtype)) {
            check_unary(op, x.clone());
        }
        for op in [Add, Div, Maximum, Minimum, Lt, Le, Gt, Ge, Eq, Ne] {
            check_binary(op, x.clone(), x.permute(&[1, 0]).unwrap());
        }
        for op in [GeluGrad, GeluExactGrad, SiluGrad] {
            check_binary(op, x.clone(), array(x.device(), dtype, &vec![2.0; n * n], &[n, n]));
        }
    }
}

#[test]
fn vectorised_functions_are_within_three_ulp() {
    let inputs: Vec<f32> = (0..=u32::MAX).step_by(16_411).map(f32::from_bits).collect();
    let x = Array::from_slice(&cpu(), &inputs, &[inputs.len()]).unwrap();
    for op in [Exp, Log, Log1p, Tanh, Sigmoid, Erf, Softplus, Floor] {
        let results = x.clone().unary(op).unwrap().to_vec::<f32>().unwrap();
        for (&x, found) in inputs.iter().zip(results) {
            let wanted = unary(op, x.into()) as f32;
            let close = found.to_bits().abs_diff(wanted.to_bits()) <= 3;
            let flushed = op == Sigmoid && x < -86.0 && found == 0.0;
            let both_nan = found.is_nan() && wanted.is_nan();
            assert!(close || flushed || both_nan, "{op:?}({x:e}) is {found:e}, not {wanted:e}");
        }
    }
}

#[test]
fn a_sole_owner_is_overwritten() {
    let device = cpu();
    let (shared, own) =
        (sample(&device, DType::F32, &[9], 1), sample(&device, DType::F32, &[9], 2));
    let (before, address) = (values(&shared), own.address());
    let result = shared.clone().binary(Sub, own.unary(Neg).unwrap(), &[9], 0).unwrap();
    assert_eq!((result.address(), values(&shared)), (address, before));
}

#[test]
fn integers_wrap_and_a_zero_divisor_is_a_fault() {
    let device = cpu();
    let apply = |op, x: i64, y: i64| {
        let [x, y] = [x, y].map(|value| Array::from_slice(&device, &[value], &[]).unwrap());
        x.binary(op, y, &[], 7).unwrap().to_vec::<i64>().unwrap()[0]
    };
    assert_eq!(apply(Add, i64::MAX, 1), i64::MIN);
    assert_eq!([apply(FloorDiv, i64::MIN, -1), apply(Rem, i64::MIN, -1)], [i64::MIN, 0]);
    assert_eq!(device.take_fault().unwrap(), None);
    assert_eq!(apply(Rem, 5, 0), 0);
    assert_eq!(device.take_fault().unwrap(), Some(Fault { tag: 7, value: 0 }));
    assert_eq!(device.take_fault().unwrap(), None);
}
