//! Random numbers that depend only on a key and an element's place in the whole tensor.

use crate::error::ensure;
use crate::{Array, DType, Device, Dims, Result};

/// Gives each element of an array its own 32 random bits.
///
/// The element at `[i, j, ..]` has the position `p = origin + i * strides[0] + j * strides[1] + ..`
/// and takes word `p % 4` of the block `philox(key, p / 4)`.
#[derive(Debug, Clone)]
pub struct Stream {
    /// Selects the sequence.
    pub key: u64,
    /// The position of the array's first element.
    pub origin: u64,
    /// The row-major strides of the whole tensor, of which the array is a box.
    pub strides: Dims,
}

/// What to make of an element's random word `w`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Distribution {
    /// `w` itself, as `i64`.
    Bits,
    /// `(w >> 8) / 2^24`, as `f32`.
    Uniform,
    /// Box-Muller, as `f32`. Words 0 and 1 of a block are a pair `(a, b)`, as are 2 and 3. With
    /// `r = sqrt(-2 ln(((a >> 8) + 1) / 2^24))` and `t = 2π (b >> 8) / 2^24`, the even position
    /// takes `r cos t` and the odd one `r sin t`.
    Normal,
}

/// Zeroes each element whose random word is below [`threshold`](Dropout::threshold), and
/// multiplies the others by [`scale`](Dropout::scale).
#[derive(Debug, Clone)]
pub struct Dropout {
    /// The share of elements to zero, in `0.0..1.0`.
    pub probability: f64,
    /// The random words.
    pub stream: Stream,
}

impl Dropout {
    /// The least word that keeps an element.
    pub fn threshold(&self) -> u32 {
        (self.probability * 2f64.powi(32)) as u32
    }

    /// The factor that keeps the mean as it was.
    pub fn scale(&self) -> f64 {
        1.0 / (1.0 - self.probability)
    }

    pub(super) fn check(&self, ndim: usize) -> Result<()> {
        let allowed = (0.0..1.0).contains(&self.probability);
        ensure!(allowed, "a dropout probability of {} is outside 0..1", self.probability);
        self.stream.expect_ndim(ndim)
    }
}

pub(crate) const PHILOX_ROUNDS: usize = 10;
pub(crate) const PHILOX_MULTIPLIERS: [u32; 2] = [0xD251_1F53, 0xCD9E_8D57];
pub(crate) const PHILOX_KEY_STEPS: [u32; 2] = [0x9E37_79B9, 0xBB67_AE85];

/// Philox4x32-10, with the counter `[low half of block, high half, 0, 0]` and the key
/// `[low half, high half]`.
#[inline(always)]
pub fn philox(key: u64, block: u64) -> [u32; 4] {
    let mut words = [block as u32, (block >> 32) as u32, 0, 0];
    let mut key = [key as u32, (key >> 32) as u32];
    for _ in 0..PHILOX_ROUNDS {
        let first = u64::from(PHILOX_MULTIPLIERS[0]) * u64::from(words[0]);
        let second = u64::from(PHILOX_MULTIPLIERS[1]) * u64::from(words[2]);
        words = [
            (second >> 32) as u32 ^ words[1] ^ key[0],
            second as u32,
            (first >> 32) as u32 ^ words[3] ^ key[1],
            first as u32,
        ];
        key = [0, 1].map(|half| key[half].wrapping_add(PHILOX_KEY_STEPS[half]));
    }
    words
}

impl Stream {
    fn expect_ndim(&self, ndim: usize) -> Result<()> {
        let fits = self.strides.len() == ndim && self.strides.last().is_none_or(|&last| last == 1);
        ensure!(fits, "{:?} are not row-major strides of {ndim} dimensions", self.strides);
        Ok(())
    }
}

impl Array {
    /// Draws one number for each element.
    pub fn random(
        device: &Device,
        distribution: Distribution,
        stream: &Stream,
        shape: &[usize],
    ) -> Result<Array> {
        stream.expect_ndim(shape.len())?;
        let dtype = if distribution == Distribution::Bits { DType::I64 } else { DType::F32 };
        let out = Array::scratch(device, dtype, shape)?;
        if !out.is_empty() {
            device.0.random(distribution, stream, &out)?;
        }
        Ok(out)
    }

    /// Applies dropout to an array of floats.
    pub fn dropout(&self, dropout: &Dropout) -> Result<Array> {
        ensure!(self.dtype.is_float(), "dropout is not defined on {self:?}");
        dropout.check(self.ndim())?;
        let x = self.contiguous()?;
        x.compute(x.dtype, &x.shape, |backend, out| backend.dropout(dropout, &x, out))
    }
}
