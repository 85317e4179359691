use oarlock_kernels::philox;

/// Selects a sequence of random numbers.
///
/// A random tensor depends only on its key and shape, so it is the same on any mesh and device.
/// Use each key once, and derive new ones from it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Key(pub(crate) u64);

/// Flipped into a key for each way of deriving, so that derived keys are unrelated to each other
/// and to the numbers that the parent draws.
const SPLIT: u64 = 0x9E37_79B9_7F4A_7C15;
const INDEX: u64 = 0xC2B2_AE3D_27D4_EB4F;
const NAME: u64 = 0x1656_67B1_9E37_79F9;

impl Key {
    /// The key for a seed.
    pub fn new(seed: u64) -> Key {
        Key(seed)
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

    /// 64 random bits on the host.
    pub fn bits(self) -> u64 {
        self.derive(0, 0).0
    }

    fn derive(self, purpose: u64, index: u64) -> Key {
        let [low, high, ..] = philox(self.0 ^ purpose, index);
        Key(u64::from(high) << 32 | u64::from(low))
    }
}
