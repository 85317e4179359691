use super::Tokens;
use crate::errors::invalid;
use crate::{IGNORED_LABEL, Key, Layout, Result, Tensor, Tree};

/// Cuts a corpus into rows of tokens, and the rows into batches.
///
/// A batch depends only on its number, so it is the same on any layout. Each pass over the corpus
/// uses a row at most once.
///
/// Running text is cut wherever a row is full. A prompt and its completion have a row to
/// themselves: if they are too long for it, they lose the start of the prompt, down to half a row,
/// and then the end of the completion. The tokenizer's start token stays.
#[derive(Debug)]
pub struct Batches {
    tokens: Tokens,
    rows: usize,
    length: usize,
    /// The rows of the whole corpus.
    all_rows: u64,
    shuffle: Option<Key>,
    in_a_pass: u64,
}

/// Tokens and their successors, each `i64[rows, length]`.
#[derive(Debug, Clone, Tree)]
pub struct Batch {
    /// What the model reads.
    pub inputs: Tensor,
    /// What it should predict: the inputs, one token on. Prompts and padding are [`IGNORED_LABEL`].
    pub targets: Tensor,
}

impl Batches {
    /// Batches of `rows` rows of `length` tokens: in order, or with a key, shuffled anew each pass.
    /// A pass leaves out the rows that do not fill a last batch.
    pub fn new(
        tokens: Tokens,
        rows: usize,
        length: usize,
        shuffle: Option<Key>,
    ) -> Result<Batches> {
        let (count, pairs) = (tokens.count(), tokens.pairs());
        let mut batches = Batches { shuffle, ..Batches::padded(tokens, rows, length)? };
        if pairs == 0 {
            batches.all_rows = (count.saturating_sub(1) / length) as u64;
        }
        batches.in_a_pass = batches.all_rows / rows as u64;
        let needed = rows as u128 * length as u128 + 1;
        match (batches.in_a_pass, pairs) {
            (0, 0) => Err(batches.tokens.error(format!(
                "the data has {count} tokens, but one batch of {rows} rows of {length} needs {needed}"
            ))),
            (0, _) => Err(batches.tokens.error(format!("the data has {pairs} pairs, but one batch needs {rows}"))),
            _ => Ok(batches),
        }
    }

    /// Batches in order that leave nothing out, as for validation. The last of a pass is padded.
    pub fn padded(tokens: Tokens, rows: usize, length: usize) -> Result<Batches> {
        if rows == 0 || length == 0 {
            return Err(invalid(format!("a batch of {rows} rows of {length} tokens is empty")));
        }
        let all_rows = match (tokens.count(), tokens.pairs()) {
            (count @ ..2, _) => return Err(tokens.error(format!("the data has {count} tokens"))),
            (count, 0) => (count - 1).div_ceil(length) as u64,
            (_, pairs) => pairs as u64,
        };
        let in_a_pass = all_rows.div_ceil(rows as u64);
        Ok(Batches { tokens, rows, length, all_rows, shuffle: None, in_a_pass })
    }

    /// The number of batches in one pass over the corpus.
    pub fn in_a_pass(&self) -> u64 {
        self.in_a_pass
    }

    /// Batch number `index`, from 0. Each rank reads only the rows that it holds under `layout`.
    pub fn get(&self, index: u64, layout: &Layout) -> Result<Batch> {
        let (pass, first_row) = (index / self.in_a_pass, index % self.in_a_pass * self.rows as u64);
        let (shape, mut targets) = ([self.rows, self.length], Vec::new());
        let inputs = layout.from_fn(shape, |region| {
            let mut inputs = Vec::new();
            for row in region[0].clone().map(|row| first_row + row as u64) {
                let row =
                    self.shuffle.map_or(row, |key| permuted(row, self.all_rows, key.at(pass)));
                let (tokens, counted) = self.row(row)?;
                let token = |column: usize| tokens.get(column).map(|&token| i64::from(token));
                for column in region[1].clone() {
                    let target = token(column + 1).filter(|_| column + 1 >= counted);
                    inputs.push(token(column).unwrap_or(0));
                    targets.push(target.unwrap_or(IGNORED_LABEL));
                }
            }
            Ok(inputs)
        })?;
        Ok(Batch { inputs, targets: layout.from_fn(shape, |_| Ok(targets))? })
    }

    /// How many pairs are too long for a row, and the row length that would hold them all.
    pub(crate) fn shortened_pairs(&self) -> Result<(usize, usize)> {
        const CHUNK: usize = 1 << 14;
        let (pairs, mut count, mut longest) = (self.tokens.pairs(), 0, 0);
        for first in (0..pairs).step_by(CHUNK) {
            for [start, .., end] in self.tokens.get_pairs(first..pairs.min(first + CHUNK))? {
                count += usize::from(end - start - 1 > self.length);
                longest = longest.max(end - start - 1);
            }
        }
        Ok((count, longest))
    }

    /// A row's tokens, and the first of them that counts as a target.
    fn row(&self, row: u64) -> Result<(Vec<u32>, usize)> {
        if row >= self.all_rows {
            return Ok((Vec::new(), 0));
        }
        let (row, room) = (row as usize, self.length + 1);
        if self.tokens.pairs() == 0 {
            let start = row * self.length;
            return Ok((self.tokens.get(start..self.tokens.count().min(start + room))?, 0));
        }
        let [start, prompt, completion, end] = self.tokens.get_pairs(row..row + 1)?[0];
        // What stays before the completion: the start tokens, and then the end of the prompt.
        let before = (completion - start).min(room.saturating_sub(end - completion).max(room / 2));
        let opening = (prompt - start).min(before);
        let rest = completion - (before - opening)..end.min(completion + room - before);
        Ok(([self.tokens.get(start..start + opening)?, self.tokens.get(rest)?].concat(), before))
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
