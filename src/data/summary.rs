//! What one reading of all the tokens tells. The cache keeps it, so that no later start reads them.

use std::fs::File;

use super::cache::word;

/// Of a sequence of tokens. Those of two sequences give that of both, one after the other.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Summary {
    pub largest: u32,
    /// Two polynomials make 64 bits that, unlike a hash, can be joined.
    crc32: u32,
    crc32c: u32,
    bytes: u64,
}

impl Summary {
    pub const STORED_BYTES: u64 = 24;

    pub fn add_tokens(&mut self, tokens: &[u32]) {
        self.largest = tokens.iter().copied().fold(self.largest, u32::max);
        self.add_bytes(Vec::from_iter(tokens.iter().map(|it| it.to_le_bytes())).as_flattened());
    }

    pub fn add_bytes(&mut self, bytes: &[u8]) {
        let mut hasher = self.hasher();
        hasher.update(bytes);
        self.crc32 = hasher.finalize();
        self.crc32c = crc32c::crc32c_append(self.crc32c, bytes);
        self.bytes += bytes.len() as u64;
    }

    pub fn followed_by(self, next: Summary) -> Summary {
        let mut hasher = self.hasher();
        hasher.combine(&next.hasher());
        Summary {
            largest: self.largest.max(next.largest),
            crc32: hasher.finalize(),
            crc32c: crc32c::crc32c_combine(self.crc32c, next.crc32c, next.bytes as usize),
            bytes: self.bytes + next.bytes,
        }
    }

    pub fn digest(self) -> u64 {
        u64::from(self.crc32) << 32 | u64::from(self.crc32c)
    }

    pub fn stored(self) -> Vec<u8> {
        [self.largest.into(), self.digest(), self.bytes].map(u64::to_le_bytes).concat()
    }

    pub fn read(file: &File, at: u64) -> Option<Summary> {
        let (largest, digest, bytes) = (word(file, at)?, word(file, at + 8)?, word(file, at + 16)?);
        let (crc32, crc32c) = ((digest >> 32) as u32, digest as u32);
        Some(Summary { largest: largest as u32, crc32, crc32c, bytes })
    }

    fn hasher(self) -> crc32fast::Hasher {
        crc32fast::Hasher::new_with_initial_len(self.crc32, self.bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::Summary;

    fn of(tokens: &[u32]) -> Summary {
        let mut summary = Summary::default();
        summary.add_tokens(tokens);
        summary
    }

    #[test]
    fn a_digest_never_changes_and_does_not_depend_on_where_the_tokens_are_cut() {
        let tokens = [1, 70000, 3, 0];
        for cut in 0..=tokens.len() {
            let joined = of(&tokens[..cut]).followed_by(of(&tokens[cut..]));
            assert_eq!((joined.digest(), joined.largest), (0x68ac2ce6_25522909, 70000));
        }
        assert_ne!(of(&[1, 3, 70000, 0]).digest(), of(&tokens).digest());
    }
}
