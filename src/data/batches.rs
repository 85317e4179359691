use itertools::Itertools;

use super::rows::Rows;
use super::{Batch, Example, Fit, Packing, TokenBatch, Tokens, Totals};
use crate::errors::ensure;
use crate::{IGNORED_LABEL, Key, Layout, Result};

/// Cuts a corpus into rows of tokens, and the rows into batches.
///
/// A batch depends only on its number, so it is the same on any layout. Each pass over the corpus
/// uses a row at most once.
///
/// Running text is cut wherever a row is full. An example has a row to itself, unless the rows are
/// [packed](Batches::packed). If a prompt and its completion are too long for a row, they lose the
/// start of the prompt, down to half a row, and then the end of the completion. The tokenizer's
/// start token stays. Any other example that is too long loses its end.
#[derive(Debug)]
pub struct Batches {
    all: Rows,
    rows: usize,
    shuffle: Option<Key>,
    in_a_pass: u64,
    /// The longest row, if each batch is only about as wide as its own longest.
    trimmed_to: Option<usize>,
    /// Whether rows that are not packed get a [`Packing`] too.
    always_has_packing: bool,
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
        let (count, examples, noun) = (tokens.count(), tokens.examples(), tokens.noun());
        let mut batches = Batches { shuffle, ..Batches::padded(tokens, rows, length)? };
        if examples == 0 {
            batches.all.count = (count.saturating_sub(1) / length) as u64;
        }
        batches.in_a_pass = batches.all.count / rows as u64;
        let needed = rows as u128 * length as u128 + 1;
        let message = match (batches.in_a_pass, examples) {
            (0, 0) => format!(
                "the data has {count} tokens, but one batch of {rows} rows of {length} needs {needed}"
            ),
            (0, _) => format!("the data has {examples} {noun}, but one batch needs {rows}"),
            _ => return Ok(batches),
        };
        Err(batches.tokens().error(message))
    }

    /// Batches in order that leave nothing out, as for validation. The last of a pass is padded.
    pub fn padded(tokens: Tokens, rows: usize, length: usize) -> Result<Batches> {
        check_shape(rows, length)?;
        Ok(Batches::of(Rows::unpacked(tokens, length)?, rows, None))
    }

    /// Batches that have every row once in each pass: in order, or with a key, shuffled anew each
    /// pass. The last of a pass is filled with rows that count nothing.
    ///
    /// A batch of examples is only about as wide as its longest, and at most `length`.
    pub fn for_epochs(
        tokens: Tokens,
        rows: usize,
        length: usize,
        shuffle: Option<Key>,
    ) -> Result<Batches> {
        let longest = (tokens.examples() > 0).then(|| tokens.longest()).transpose()?;
        let trimmed_to = longest.map(|longest| longest.min(length));
        Ok(Batches { shuffle, trimmed_to, ..Batches::padded(tokens, rows, length)? })
    }

    /// As [`for_epochs`](Batches::for_epochs), but with several examples in each row of `length`
    /// tokens. [`batch`](Batches::batch) gives them with their [`Packing`].
    ///
    /// Each record of text is an example, or several if it is longer than a row. Text that has no
    /// records is cut as usual. The rows are made once, from the examples in order or in the key's
    /// order, and keep about 4 bytes of memory for each example.
    pub fn packed(
        tokens: Tokens,
        rows: usize,
        length: usize,
        shuffle: Option<Key>,
    ) -> Result<Batches> {
        check_shape(rows, length)?;
        let all = Rows::packed(tokens, length, shuffle.map(|key| key.named("packing")))?;
        Ok(Batches::of(all, rows, shuffle))
    }

    /// Whether [`batch`](Batches::batch) gives a [`Packing`] also if the rows are not packed, so that
    /// a model can tell their padding.
    #[must_use]
    pub fn with_packing(self, always: bool) -> Batches {
        Batches { always_has_packing: always, ..self }
    }

    /// Whether its batches have a [`Packing`].
    pub fn has_packing(&self) -> bool {
        self.is_packed() || self.always_has_packing
    }

    /// The number of batches in one pass over the corpus.
    pub fn in_a_pass(&self) -> u64 {
        self.in_a_pass
    }

    /// The number of rows that the corpus makes.
    pub fn all_rows(&self) -> u64 {
        self.all.count
    }

    /// The shape of the widest batch that there can be.
    pub fn shape(&self) -> [usize; 2] {
        [self.rows, self.trimmed_to.unwrap_or(self.length())]
    }

    /// The most tokens that a row may have.
    pub fn length(&self) -> usize {
        self.all.length
    }

    /// Whether a row may have several examples.
    pub fn is_packed(&self) -> bool {
        self.all.is_packed()
    }

    /// The corpus.
    pub fn tokens(&self) -> &Tokens {
        &self.all.tokens
    }

    /// Batch number `index`, from 0. Each rank reads only the rows that it holds under `layout`.
    ///
    /// It fails if the rows are packed, since a `Batch` cannot keep their examples apart.
    pub fn get(&self, index: u64, layout: &Layout) -> Result<Batch> {
        ensure!(
            !self.is_packed(),
            "the rows are packed: take them with `batch`, and not with `get`"
        );
        self.batch(index, layout).map(|it| Batch { inputs: it.inputs, targets: it.targets })
    }

    /// As [`get`](Batches::get), for rows that are packed or not.
    pub fn batch(&self, index: u64, layout: &Layout) -> Result<TokenBatch> {
        let shape = [self.rows, self.width(index)?];
        let mut own: [Vec<i64>; 4] = Default::default();
        let inputs = layout.from_fn(shape, |region| {
            for row in region[0].clone() {
                let examples = self.all.get(self.row(index, row))?;
                let columns = columns(&examples, self.all.length).chain(std::iter::repeat(PADDING));
                for column in columns.take(region[1].end).skip(region[1].start) {
                    own.iter_mut().zip(column).for_each(|(values, value)| values.push(value));
                }
            }
            Ok(std::mem::take(&mut own[0]))
        })?;
        let [_, targets, segments, positions] = own;
        let tensor = |values| layout.from_fn(shape, |_| Ok(values));
        let packing = match self.has_packing() {
            true => Some(Packing { segments: tensor(segments)?, positions: tensor(positions)? }),
            false => None,
        };
        Ok(TokenBatch { inputs, targets: tensor(targets)?, packing })
    }

    /// The inputs of batch number `index` that are not padding.
    pub fn real_tokens(&self, index: u64) -> Result<usize> {
        (0..self.rows).map(|row| self.all.filled(self.row(index, row))).sum()
    }

    /// The examples in the order of the data, cut as their rows cut them, and not padded. Running
    /// text is given by records if it has them, and otherwise by rows.
    pub fn examples(&self) -> impl Iterator<Item = Result<Example>> {
        self.all.examples()
    }

    /// How many examples are cut, and how many count nothing. It reads no tokens.
    pub fn fit(&self) -> Result<Fit> {
        self.all.fit()
    }

    /// The figures of one pass, for which it reads the whole corpus.
    pub fn totals(&self) -> Result<Totals> {
        Totals::of(&self.all)
    }

    /// How many different widths the batches may have. A step is compiled once for each.
    pub fn widths(&self) -> Result<usize> {
        let Some(length) = self.trimmed_to else { return Ok(1) };
        let widths = self.tokens().all_bounds().map_ok(|it| it.width(0, self.length()));
        widths.process_results(|all| all.map(|width| rounded(width, length)).unique().count())
    }

    /// The number of columns of batch number `index`.
    fn width(&self, index: u64) -> Result<usize> {
        let Some(length) = self.trimmed_to else { return Ok(self.length()) };
        let mut widths = (0..self.rows).map(|row| self.all.filled(self.row(index, row)));
        let longest = widths.try_fold(1, |longest, it| it.map(|it| it.max(longest)))?;
        Ok(rounded(longest, length))
    }

    fn of(all: Rows, rows: usize, shuffle: Option<Key>) -> Batches {
        let in_a_pass = all.count.div_ceil(rows as u64);
        Batches { all, rows, shuffle, in_a_pass, trimmed_to: None, always_has_packing: false }
    }

    /// Which of all the rows a batch has at this place. It is past the last if it only fills up.
    fn row(&self, index: u64, place: usize) -> u64 {
        let row = index % self.in_a_pass * self.rows as u64 + place as u64;
        let shuffle = self.shuffle.filter(|_| row < self.all.count);
        shuffle.map_or(row, |key| permuted(row, self.all.count, key.at(index / self.in_a_pass)))
    }
}

/// Each width is compiled anew, so it is rounded up to one of 16, which a compiled function can all
/// keep: eight even steps up to a quarter of the length, and four for each doubling after.
fn rounded(width: usize, length: usize) -> usize {
    const NARROWEST: usize = 16;
    let step = (width.next_power_of_two() / 8).max(length.next_power_of_two() / 32);
    width.next_multiple_of(step.max(NARROWEST)).min(length)
}

fn check_shape(rows: usize, length: usize) -> Result<()> {
    ensure!(rows > 0 && length > 0, "a batch of {rows} rows of {length} tokens is empty");
    ensure!(length <= usize::MAX / 4, "no row can have {length} tokens");
    Ok(())
}

/// An input, its target, its segment and its position.
type Column = [i64; 4];

const PADDING: Column = [0, IGNORED_LABEL, 0, 0];

fn columns(examples: &[Example], length: usize) -> impl Iterator<Item = Column> {
    examples.iter().zip(1..).flat_map(move |(Example { tokens, counted }, segment)| {
        (0..tokens.len().min(length)).map(move |position| {
            let target = tokens.get(position + 1).filter(|_| counted[position + 1]);
            let target = target.map_or(IGNORED_LABEL, |&token| token.into());
            [tokens[position].into(), target, segment, position as i64]
        })
    })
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
