use oarlock_kernels::{Array, DType, Device, Element, Result, Scalar, cuda, philox, with_element};

pub const FLOATS: [DType; 4] = [DType::F64, DType::F32, DType::F16, DType::BF16];
pub const FUSABLE: [DType; 3] = [DType::F32, DType::F16, DType::BF16];

/// GPU 0, or a notice that the test was skipped.
pub fn gpu() -> Option<Device> {
    let emulated = std::env::var("OARLOCK_EMULATED_GPUS").is_ok_and(|count| !count.is_empty());
    match cuda::device_count() {
        Err(why) if !emulated => {
            oarlock_skip::skip(why);
            None
        }
        _ => Some(Device::cuda(0).unwrap()),
    }
}

/// How far a GPU's result may be from the CPU's.
#[derive(Clone, Copy)]
pub enum Within {
    Exactly,
    /// One rounding to the result's dtype, and this many in the type of its arithmetic. Both are
    /// relative to the CPU's value, or to 1 if that is larger.
    Roundings(f64),
}

/// Runs cases on both devices, and gathers every disagreement before it fails.
pub struct Suite {
    devices: [Device; 2],
    cases: usize,
    failures: Vec<String>,
}

pub fn suite(body: impl FnOnce(&mut Suite)) {
    let Some(gpu) = gpu() else { return };
    let mut suite = Suite { devices: [Device::cpu(1).unwrap(), gpu], cases: 0, failures: vec![] };
    body(&mut suite);
    let Suite { cases, failures, .. } = suite;
    let shown = failures[..failures.len().min(12)].join("\n");
    assert!(cases > 0 && failures.is_empty(), "{} of {cases} failed:\n{shown}", failures.len());
}

impl Suite {
    pub fn check(&mut self, what: &str, within: Within, case: impl Fn(&Device) -> Result<Array>) {
        self.check_all(what, within, |on| Ok([case(on)?]));
    }

    /// The GPU's result must be exactly what the CPU gives for `case`, or else for `other`.
    pub fn check_either(
        &mut self,
        what: &str,
        case: impl Fn(&Device) -> Result<Array>,
        other: impl Fn(&Device) -> Result<Array>,
    ) {
        let failures = self.failures.len();
        self.check(what, Within::Exactly, &case);
        if self.failures.drain(failures..).count() > 0 {
            self.check(what, Within::Exactly, |on| if on.is_host() { other(on) } else { case(on) });
        }
    }

    pub fn check_all<const N: usize>(
        &mut self,
        what: &str,
        within: Within,
        case: impl Fn(&Device) -> Result<[Array; N]>,
    ) {
        let [cpu, gpu] = &self.devices;
        let (wanted, wanted_fault) = (case(cpu).expect(what), cpu.take_fault().unwrap());
        let outcome = case(gpu).and_then(|found| {
            let fault = gpu.take_fault()?;
            if fault != wanted_fault {
                return Ok(Some(format!("the fault is {fault:?}, not {wanted_fault:?}")));
            }
            let each = (0..N).map(|index| difference(&found[index], &wanted[index], within));
            each.filter_map(Result::transpose).next().transpose()
        });
        self.cases += 1;
        let failure = outcome.unwrap_or_else(|error| Some(error.to_string()));
        self.failures.extend(failure.map(|why| format!("{what}: {why}")));
    }
}

fn difference(found: &Array, wanted: &Array, within: Within) -> Result<Option<String>> {
    let dtype = wanted.dtype();
    if (found.dtype(), found.shape()) != (dtype, wanted.shape()) {
        return Ok(Some(format!("found {found:?}, not {wanted:?}")));
    }
    let tolerance = match within {
        Within::Exactly => 0.,
        Within::Roundings(count) => epsilon(dtype) + count * epsilon(dtype.widened()),
    };
    let agree = |(x, y): &(Scalar, Scalar)| match (*x, *y) {
        (Scalar::Float(x), Scalar::Float(y)) if y.is_finite() => {
            (x - y).abs() <= tolerance * y.abs().max(1.)
        }
        (Scalar::Float(x), Scalar::Float(y)) if y.is_nan() => x.is_nan(),
        _ => x == y,
    };
    let mut pairs = scalars(found)?.into_iter().zip(scalars(wanted)?).enumerate();
    let first = pairs.find(|(_, pair)| !agree(pair));
    Ok(first.map(|(index, (x, y))| format!("element {index} of {found:?} is {x:?}, not {y:?}")))
}

fn scalars(array: &Array) -> Result<Vec<Scalar>> {
    with_element!(array.dtype(), T => Ok(array.to_vec::<T>()?.into_iter().map(T::to_scalar).collect()))
}

fn epsilon(dtype: DType) -> f64 {
    match dtype {
        DType::F64 => f64::EPSILON,
        DType::F32 => f32::EPSILON.into(),
        DType::F16 => 1. / 1024.,
        DType::BF16 => 1. / 128.,
        _ => 0.,
    }
}

/// Converts `element(index)` on the host, so that no kernel is involved.
pub fn array<S: Into<Scalar>>(
    on: &Device,
    dtype: DType,
    shape: &[usize],
    element: impl Fn(usize) -> S,
) -> Result<Array> {
    let scalars: Vec<Scalar> = (0..shape.iter().product()).map(|at| element(at).into()).collect();
    with_element!(dtype, T => {
        Array::from_slice(on, &scalars.into_iter().map(T::from_scalar).collect::<Vec<_>>(), shape)
    })
}

/// Floats between -2 and 2, integers from -20 to 20, or booleans.
pub fn sample(on: &Device, dtype: DType, shape: &[usize], seed: u64) -> Result<Array> {
    array(on, dtype, shape, |index| {
        let word = philox(seed, index as u64)[0];
        match dtype {
            DType::Bool => Scalar::Int((word % 2).into()),
            _ if dtype.is_integer() => Scalar::Int(i64::from(word % 41) - 20),
            _ => Scalar::Float(f64::from(word) / f64::from(1 << 30) - 2.),
        }
    })
}

/// The values at which arithmetic and conversions have special cases.
pub fn edges(on: &Device, dtype: DType) -> Result<Array> {
    let (infinity, most) = (f64::INFINITY, i64::from(i32::MAX));
    let floats =
        [0., -0., 1., -1., 0.5, -2.5, 9., -30., 300., 3e9, -1e19, infinity, -infinity, f64::NAN];
    let integers = [0, 1, -1, 2, -7, 13, 255, 256, most, -most - 1, i64::MAX, i64::MIN];
    match dtype.is_float() {
        true => array(on, dtype, &[floats.len()], |index| floats[index]),
        false => array(on, dtype, &[integers.len()], |index| integers[index]),
    }
}

/// How the elements of a sample lie in memory.
#[derive(Debug, Clone, Copy)]
pub enum Layout {
    Contiguous,
    /// All dimensions are stored in reverse order.
    Transposed,
    /// Every other element of a row.
    Gapped,
    /// Rows start one element into longer ones.
    Unaligned,
    /// Rows are padded to a multiple of 16 elements.
    Padded,
    /// Each row repeats one element.
    RepeatedElement,
    RepeatedRow,
}

impl Layout {
    pub const ALL: [Layout; 7] = {
        use Layout::*;
        [Contiguous, Transposed, Gapped, Unaligned, Padded, RepeatedElement, RepeatedRow]
    };

    pub fn sample(self, on: &Device, dtype: DType, shape: &[usize], seed: u64) -> Result<Array> {
        self.arrange(shape, |shape| sample(on, dtype, shape, seed))
    }

    /// A view of what `stored` makes for another shape.
    pub fn arrange(
        self,
        shape: &[usize],
        stored: impl Fn(&[usize]) -> Result<Array>,
    ) -> Result<Array> {
        let Some((&width, leading)) = shape.split_last() else { return stored(shape) };
        let (last, with_width) = (leading.len(), |width| stored(&[leading, &[width]].concat()));
        match self {
            Layout::Contiguous => stored(shape),
            Layout::Transposed => {
                let reversed: Vec<_> = shape.iter().rev().copied().collect();
                stored(&reversed)?.permute(&(0..=last).rev().collect::<Vec<_>>())
            }
            Layout::Gapped => with_width(2 * width)?.step_by(last, 2),
            Layout::Unaligned => with_width(width + 3)?.narrow(last, 1..width + 1),
            Layout::Padded => with_width((width + 1).next_multiple_of(16))?.narrow(last, 0..width),
            Layout::RepeatedElement => with_width(1)?.broadcast_to(shape),
            Layout::RepeatedRow => stored(&[width])?.broadcast_to(shape),
        }
    }
}

/// Every pairing of an `A` and a `B`.
pub fn pairs<A: Copy, B: Copy>(first: &[A], second: &[B]) -> Vec<(A, B)> {
    first.iter().flat_map(|&a| second.iter().map(move |&b| (a, b))).collect()
}
