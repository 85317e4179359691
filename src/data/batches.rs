use super::Tokens;
use crate::errors::invalid;
use crate::{Key, Layout, Result, Tensor, Tree};

/// Cuts a corpus into rows of tokens, and the rows into batches.
///
/// A batch depends only on its number, so it is the same on any layout. Each pass over the corpus
/// uses a row at most once, and leaves out those that do not fill a last batch.
#[derive(Debug)]
pub struct Batches {
    tokens: Tokens,
    rows: usize,
    length: usize,
    shuffle: Option<Key>,
}

/// Tokens and their successors, each `i64[rows, length]`.
#[derive(Debug, Clone, Tree)]
pub struct Batch {
    /// What the model reads.
    pub inputs: Tensor,
    /// What it should predict: the inputs, one token on.
    pub targets: Tensor,
}

impl Batches {
    /// Batches of `rows` rows of `length` tokens: in order, or with a key, shuffled anew each pass.
    pub fn new(
        tokens: Tokens,
        rows: usize,
        length: usize,
        shuffle: Option<Key>,
    ) -> Result<Batches> {
        if rows == 0 || length == 0 {
            return Err(invalid(format!("a batch of {rows} rows of {length} tokens is empty")));
        }
        let needed = rows as u128 * length as u128 + 1;
        if (tokens.count() as u128) < needed {
            return Err(tokens.error(format!(
                "the data has {} tokens, but one batch of {rows} rows of {length} needs {needed}",
                tokens.count()
            )));
        }
        Ok(Batches { tokens, rows, length, shuffle })
    }

    /// Batch number `index`, from 0. Each rank reads only what it holds under `layout`.
    pub fn get(&self, index: u64, layout: &Layout) -> Result<Batch> {
        let all_rows = ((self.tokens.count() - 1) / self.length) as u64;
        let in_a_pass = all_rows / self.rows as u64;
        let (pass, first_row) = (index / in_a_pass, index % in_a_pass * self.rows as u64);
        let start = |row: usize| {
            let in_order = first_row + row as u64;
            let row =
                self.shuffle.map_or(in_order, |key| permuted(in_order, all_rows, key.at(pass)));
            row as usize * self.length
        };
        let shifted = |shift: usize| {
            layout.from_fn([self.rows, self.length], |region| {
                let mut values = Vec::new();
                for start in region[0].clone().map(|row| start(row) + shift) {
                    let tokens = self.tokens.get(start + region[1].start..start + region[1].end)?;
                    values.extend(tokens.into_iter().map(i64::from));
                }
                Ok(values)
            })
        };
        Ok(Batch { inputs: shifted(0)?, targets: shifted(1)? })
    }
}

/// Entry `index` of a random permutation of `0..count`, with no table: a Feistel network permutes
/// a power of four, and is applied again until its result is in range.
fn permuted(mut index: u64, count: u64, key: Key) -> u64 {
    let half_bits = count.next_power_of_two().ilog2().div_ceil(2).max(1);
    let mask = (1 << half_bits) - 1;
    loop {
        let (mut high, mut low) = (index >> half_bits, index & mask);
        for round in 0..6 {
            (high, low) = (low, high ^ (key.at(round).at(low).bits() & mask));
        }
        index = high << half_bits | low;
        if index < count {
            return index;
        }
    }
}
