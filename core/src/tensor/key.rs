use oarlock_kernels::philox;

use crate::graph::trace::RowRange;
use crate::ops::apply::composite;
use crate::tensor::symbolic::{Binder, SymInt};
use crate::{Int, Mesh, Result, Tensor};

/// Selects a sequence of random numbers.
///
/// A random tensor depends only on its key, its shape, and the iterations of the loops around it.
/// So it is the same on any mesh and device, eager or compiled. Use each key once, and derive new
/// ones from it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Key {
    path: u64,
    /// Stands for the numbers that it was varied by, or is zero. Deriving leaves it alone, so a
    /// graph may learn it only when it runs.
    variation: SymInt,
    /// In a micro-batch, a tensor that is drawn is these rows of that of the whole batch.
    pub(crate) rows: Option<RowRange>,
}

/// Flipped into a key for each way of deriving, so that derived keys are unrelated to each other
/// and to the numbers that the parent draws.
const SPLIT: u64 = 0x9E37_79B9_7F4A_7C15;
const INDEX: u64 = 0xC2B2_AE3D_27D4_EB4F;
const NAME: u64 = 0x1656_67B1_9E37_79F9;
const VARY: u64 = 0x85EB_CA77_C2B2_AE63;
const LOOP: u64 = 0x27D4_EB2F_1656_67C5;

impl Key {
    /// The key for a seed.
    pub fn new(seed: u64) -> Key {
        Key { path: seed, variation: SymInt::Known(0), rows: None }
    }

    /// `N` independent keys.
    pub fn split<const N: usize>(self) -> [Key; N] {
        std::array::from_fn(|index| self.derive(SPLIT, index as u64))
    }

    /// An independent key for each number, such as a step or a layer.
    pub fn at(self, index: u64) -> Key {
        self.derive(INDEX, index)
    }

    /// An independent key for each name, such as a parameter's path.
    pub fn named(self, name: &str) -> Key {
        name.bytes().fold(self.derive(NAME, 0), |key, byte| key.derive(NAME, byte.into()))
    }

    /// An independent key for each value of an integer tensor with one element. With that tensor
    /// among its inputs, one graph draws other numbers on each call.
    #[track_caller]
    pub fn varied(self, by: &Tensor) -> Result<Key> {
        composite("varied", &[by], || {
            let arguments = [self.variation, Int::from(by).sym_int()?];
            let vary = |it: &[i64]| Ok(mix(it[0] as u64 ^ VARY, it[1] as u64) as i64);
            Ok(Key { variation: SymInt::compute(by.mesh(), "vary", &arguments, vary)?, ..self })
        })
    }

    /// 64 random bits on the host. They do not change with [`varied`](Key::varied), or in a loop.
    pub fn bits(self) -> u64 {
        mix(self.path, 0)
    }

    /// The key that a random op draws from in the loops that are under way.
    pub(crate) fn here(self, mesh: &Mesh) -> Result<Key> {
        let variation = match [self.variation, mesh.world().iteration()] {
            [SymInt::Known(0), only] | [only, SymInt::Known(0)] => only,
            both => SymInt::compute(mesh, "vary_in_loop", &both, |it| {
                Ok(if it.contains(&0) {
                    it[0] | it[1]
                } else {
                    mix(it[0] as u64, it[1] as u64) as i64
                })
            })?,
        };
        Ok(Key { variation, ..self })
    }

    pub(crate) fn on_rows(self, rows: RowRange) -> Key {
        Key { rows: Some(rows), ..self }
    }

    pub(crate) fn bound(self, bind: &mut Binder) -> Result<Key> {
        let rows = self.rows.map(|it| it.bound(bind)).transpose()?;
        Ok(Key { variation: self.variation.bound(bind)?, rows, ..self })
    }

    /// What Philox takes.
    pub(crate) fn seed(self) -> Result<u64> {
        Ok(match self.variation.get()? {
            0 => self.path,
            variation => mix(self.path ^ VARY, variation as u64),
        })
    }

    /// What a checkpoint stores.
    pub(crate) fn write(&self) -> Option<String> {
        Some(format!("key {} {}", self.path, self.variation.get().ok()?))
    }

    pub(crate) fn read(text: &str) -> Option<Key> {
        let (path, variation) = text.strip_prefix("key ")?.split_once(' ')?;
        Some(Key {
            variation: SymInt::Known(variation.parse().ok()?),
            ..Key::new(path.parse().ok()?)
        })
    }

    fn derive(self, purpose: u64, index: u64) -> Key {
        Key { path: mix(self.path ^ purpose, index), ..self }
    }
}

/// Runs `body` as one iteration of a loop, in which random ops give fresh values.
pub(crate) fn in_iteration<T>(
    mesh: &Mesh,
    index: SymInt,
    body: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let arguments = [mesh.world().iteration(), index];
    let nested = |it: &[i64]| Ok(mix(it[0] as u64 ^ LOOP, it[1] as u64) as i64);
    mesh.world().in_iteration(SymInt::compute(mesh, "iteration", &arguments, nested)?, body)
}

fn mix(key: u64, index: u64) -> u64 {
    let [low, high, ..] = philox(key, index);
    u64::from(high) << 32 | u64::from(low)
}
