use oarlock_kernels::{Array, DType, Distribution, Dropout, Stream, philox};

use crate::support::*;

/// Shapes, with the strides of the tensors that they are boxes of.
const BOXES: [(&[usize], &[usize]); 6] = [
    (&[], &[]),
    (&[0, 3], &[3, 1]),
    (&[3, 5, 7], &[90, 9, 1]),
    (&[9, 1], &[5, 1]),
    (&[4, 3, 5], &[30, 5, 1]),
    (&[17, 3001], &[3003, 1]),
];

/// Starts just before the low half of the counter overflows.
pub fn stream(strides: &[usize]) -> Stream {
    Stream { key: 0x1234_5678_9ABC_DEF0, origin: (1 << 34) - 13, strides: strides.into() }
}

fn positions(stream: &Stream, shape: &[usize]) -> Vec<u64> {
    let offset = |index: Vec<usize>| index.iter().zip(&stream.strides).map(|(i, s)| i * s).sum();
    indices(shape).map(offset).map(|offset: usize| stream.origin + offset as u64).collect()
}

fn word(stream: &Stream, position: u64) -> u32 {
    philox(stream.key, position / 4)[position as usize % 4]
}

/// What dropout multiplies each element by.
pub fn mask(dropout: &Dropout, shape: &[usize]) -> Vec<f64> {
    let kept = |position| word(&dropout.stream, position) >= dropout.threshold();
    let factor = |position| f64::from(kept(position)) * dropout.scale();
    positions(&dropout.stream, shape).into_iter().map(factor).collect()
}

#[test]
fn philox_gives_its_published_first_block() {
    assert_eq!(philox(0, 0), [0x6627_E8D5, 0xE169_C58D, 0xBC57_AC4C, 0x9B00_DBD8]);
}

#[test]
fn each_element_follows_from_its_position() {
    for (device, (shape, strides)) in on_devices(&BOXES) {
        let stream = stream(strides);
        let unit = |position| f64::from(word(&stream, position) >> 8) / f64::from(1 << 24);
        let normal = |position: u64| {
            let radius = (-2.0 * (unit(position & !1) + 0.5f64.powi(24)).ln()).sqrt();
            let angle = std::f64::consts::TAU * unit(position | 1);
            radius * if position.is_multiple_of(2) { angle.cos() } else { angle.sin() }
        };
        let expect = |rule: &dyn Fn(u64) -> f64| -> Vec<f64> {
            positions(&stream, shape).into_iter().map(rule).collect()
        };
        let draw = |distribution| Array::random(&device, distribution, &stream, shape).unwrap();
        assert_eq!(values(&draw(Distribution::Bits)), expect(&|at| word(&stream, at).into()));
        assert_eq!(values(&draw(Distribution::Uniform)), expect(&unit));
        assert_close(&draw(Distribution::Normal), &expect(&normal), 3.0, "normal");
    }
}

#[test]
fn dropout_follows_the_stream() {
    for (device, (shape, strides)) in on_devices(&BOXES) {
        let dropout = Dropout { probability: 0.3, stream: stream(strides) };
        let mask = mask(&dropout, shape);
        for &dtype in DType::ALL.iter().filter(|dtype| dtype.is_float()) {
            let x = sample(&device, dtype, shape, 1);
            let expected: Vec<f64> = values(&x).iter().zip(&mask).map(|(x, m)| x * m).collect();
            assert_close(&x.dropout(&dropout).unwrap(), &expected, 1.0, "dropout");
        }
    }
}

#[test]
fn a_probability_out_of_range_is_an_error() {
    let x = sample(&cpu(), DType::F32, &[4], 1);
    for probability in [-0.1, 1.0, f64::NAN] {
        assert!(x.dropout(&Dropout { probability, stream: stream(&[1]) }).is_err());
    }
}
