use oarlock_kernels::{Array, DType, Device, Element, Scalar, philox, with_element};

pub const FUSABLE: [DType; 3] = [DType::F32, DType::F16, DType::BF16];

pub fn cpu() -> Device {
    Device::cpu(1).unwrap()
}

/// Every pairing of a device, with one thread or three, and a case.
pub fn on_devices<T: Clone>(cases: &[T]) -> Vec<(Device, T)> {
    let devices = [1, 3].map(|threads| Device::cpu(threads).unwrap());
    devices.iter().flat_map(|on| cases.iter().map(|case| (on.clone(), case.clone()))).collect()
}

pub fn array(device: &Device, dtype: DType, values: &[f64], shape: &[usize]) -> Array {
    Array::from_slice(device, values, shape).unwrap().cast(dtype).unwrap()
}

/// Floats between -2 and 2, integers from -20 to 20, or booleans.
pub fn sample(device: &Device, dtype: DType, shape: &[usize], seed: u64) -> Array {
    let draw = |index: usize| {
        let word = philox(seed, index as u64)[0];
        match dtype {
            DType::Bool => f64::from(word % 2),
            DType::U8 => f64::from(word % 21),
            DType::I64 | DType::I32 => f64::from(word % 41) - 20.0,
            _ => f64::from(word) / f64::from(1 << 30) - 2.0,
        }
    };
    array(device, dtype, &(0..shape.iter().product()).map(draw).collect::<Vec<_>>(), shape)
}

/// Samples that are contiguous, transposed, gapped, padded and broadcast.
pub fn layouts(device: &Device, dtype: DType, shape: &[usize], seed: u64) -> Vec<Array> {
    let stored = |shape: &[usize]| sample(device, dtype, shape, seed);
    let Some((&width, leading)) = shape.split_last() else { return vec![stored(shape)] };
    let last = leading.len();
    let with_width = |width| stored(&[leading, &[width]].concat());
    let reversed: Vec<usize> = shape.iter().rev().copied().collect();
    vec![
        stored(shape),
        stored(&reversed).permute(&(0..=last).rev().collect::<Vec<_>>()).unwrap(),
        with_width(2 * width).step_by(last, 2).unwrap(),
        with_width(width + 3).narrow(last, 1..width + 1).unwrap(),
        with_width(1).broadcast_to(shape).unwrap(),
        stored(&[width]).broadcast_to(shape).unwrap(),
    ]
}

pub fn values(array: &Array) -> Vec<f64> {
    array.to_vec().unwrap()
}

/// The value that a dtype stores for an exact result. Integers wrap.
pub fn stored(dtype: DType, value: f64) -> f64 {
    let scalar = if dtype.is_float() { Scalar::Float(value) } else { Scalar::Int(value as i64) };
    with_element!(dtype, E => E::from_scalar(scalar).to_scalar().to_f64())
}

fn epsilon(dtype: DType) -> f64 {
    match dtype {
        DType::F64 => f64::EPSILON,
        DType::F32 => f32::EPSILON.into(),
        DType::F16 => 1.0 / 1024.0,
        DType::BF16 => 1.0 / 128.0,
        _ => 0.0,
    }
}

/// Allows one rounding to the array's dtype, and `roundings` in the type of its arithmetic, both
/// relative to the expected value or to 1 if that is larger.
#[track_caller]
pub fn assert_close(actual: &Array, expected: &[f64], roundings: f64, what: &str) {
    let dtype = actual.dtype();
    let tolerance = epsilon(dtype) + roundings * epsilon(dtype.widened());
    assert_eq!(actual.len(), expected.len(), "{what}: the length of {actual:?}");
    for (index, (found, &wanted)) in values(actual).into_iter().zip(expected).enumerate() {
        let wanted = stored(dtype, wanted);
        let near =
            wanted.is_finite() && (found - wanted).abs() <= tolerance * wanted.abs().max(1.0);
        let same = found == wanted || found.is_nan() && wanted.is_nan();
        assert!(near || same, "{what}: element {index} of {actual:?} is {found}, not {wanted}");
    }
}

/// The index of each element, in row-major order.
pub fn indices(shape: &[usize]) -> impl Iterator<Item = Vec<usize>> {
    (0..shape.iter().product()).map(|mut position: usize| {
        let mut index = shape.to_vec();
        for at in index.iter_mut().rev() {
            (*at, position) = (position % *at, position / *at);
        }
        index
    })
}

pub fn position(index: &[usize], shape: &[usize]) -> usize {
    index.iter().zip(shape).fold(0, |position, (at, size)| position * size + at)
}
