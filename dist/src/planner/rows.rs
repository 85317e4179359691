//! Whether the rows of a batch are independent, so that micro-batches give the same result.

use std::iter::zip;

use oarlock_core::Placement::{self, Partial, Replicate, Shard};
use oarlock_core::sketch::{Datum, Flow, Operation, Probes, Strategy};
use oarlock_kernels::Event;

/// They are if two ranks, each with half of them and all of the parameters, need no transfer until
/// they add up their results.
///
/// `doubled` is the same loss of twice the rows, which shows what depends on their number. The first
/// data of both are so many `parameters`, then `inputs`. The loss's key starts past row 0.
pub(super) fn are_independent(
    [flow, doubled]: [&Flow; 2],
    probes: &mut Probes,
    parameters: usize,
    inputs: usize,
) -> bool {
    let rows = flow.data[parameters].shape[0];
    let is_alike =
        |(a, b): (&Operation, &Operation)| (&a.operands, &a.results) == (&b.operands, &b.results);
    let same_program = flow.data.len() == doubled.data.len()
        && flow.operations.len() == doubled.operations.len()
        && zip(&flow.operations, &doubled.operations).all(is_alike);
    let grown = zip(&flow.data, &doubled.data).map(|(own, twice)| growth(own, twice, rows));
    let Some(grown) = grown.collect::<Option<Vec<_>>>().filter(|_| same_program) else {
        return false;
    };
    // Numbers from the loss's key continue along the first dimension from one micro-batch to the
    // next, and those from any other key repeat.
    let draws_alike = |(datum, &grown): (&Datum, &Placement)| match datum.drawn_from_row {
        None => true,
        Some(0) => grown == Replicate,
        Some(_) => grown == Shard(0) && datum.shape[0] == rows,
    };
    if !zip(&flow.data, &grown).all(draws_alike) {
        return false;
    }
    let mut is_computed = vec![false; flow.data.len()];
    flow.operations.iter().flat_map(|it| &it.results).for_each(|&it| is_computed[it] = true);
    // A table from the host with an entry for each row would start anew in each micro-batch.
    let is_given = |(index, datum): (usize, &Datum)| match grown[index] {
        Shard(_) => {
            let is_filled = !datum.meaning.is_empty() && !is_computed[index];
            (index < parameters + inputs || is_filled).then_some(grown[index])
        }
        _ => (index < parameters || datum.is_constant).then_some(grown[index]),
    };
    let placed = flow.data.iter().enumerate().map(is_given).collect();
    Halves { flow, grown, placed }.add_up(probes)
}

/// How two halves of the batch would hold a tensor, if its growth with the rows allows any way: a
/// dimension that doubles is sharded, and a number that doubles is partial.
fn growth(own: &Datum, doubled: &Datum, rows: usize) -> Option<Placement> {
    if own.shape.len() != doubled.shape.len() || own.meaning != doubled.meaning {
        return None;
    }
    let mut changed = (0..own.shape.len()).filter(|&dim| own.shape[dim] != doubled.shape[dim]);
    match (changed.next(), changed.next()) {
        (None, _) if own.number.map(f64::to_bits) == doubled.number.map(f64::to_bits) => {
            Some(Replicate)
        }
        (None, _) => (own.number.map(|it| 2.0 * it) == doubled.number).then_some(Partial),
        (Some(dim), None) => {
            let size = own.shape[dim];
            (size.is_multiple_of(rows) && 2 * size == doubled.shape[dim]).then_some(Shard(dim))
        }
        _ => None,
    }
}

struct Halves<'a> {
    flow: &'a Flow,
    grown: Vec<Placement>,
    /// Where each datum lies, once that is known.
    placed: Vec<Option<Placement>>,
}

impl Halves<'_> {
    fn add_up(mut self, probes: &mut Probes) -> bool {
        let flow = self.flow;
        let is_op = |it: &Operation| it.results.iter().any(|&it| !flow.data[it].meaning.is_empty());
        // Loops hand values back to earlier ops, and a zero may become partial there.
        for _ in 0..2 * flow.handovers.len() + 2 {
            let (before, mut all_fit) = (self.placed.clone(), true);
            for operation in flow.operations.iter().filter(|it| is_op(it)) {
                all_fit &= self.run(operation, &probes.strategies(flow, operation, 0, 2));
            }
            for &[from, to] in &flow.handovers {
                all_fit &= self.hand_over(from, to);
            }
            if self.placed == before {
                // A predicate that is partial would differ between micro-batches, and no op takes one.
                let is_sum = |it: &Option<usize>| it.and_then(|it| before[it]) == Some(Partial);
                let mut attributes = flow.data.iter().flat_map(|datum| &datum.attributes);
                return all_fit
                    && flow.results.iter().all(is_sum)
                    && attributes.all(|&it| before[it].is_none_or(|it| it == Replicate));
            }
        }
        false
    }

    /// Places the results, and tells whether the op needs no transfer.
    fn run(&mut self, operation: &Operation, strategies: &[Strategy]) -> bool {
        let Operation { operands, results, .. } = operation;
        // What is made or broadcast from nothing of the batch is alike in every row.
        if operands.iter().all(|&it| self.placed[it] == Some(Replicate)) {
            results.iter().for_each(|&it| self.placed[it] = Some(self.grown[it]));
            return true;
        }
        let fits = |strategy: &&Strategy| {
            let gives = |(&datum, &made): (&usize, &Placement)| match self.grown[datum] {
                Shard(dim) => made == Shard(dim),
                _ => made == Partial,
            };
            zip(operands, &strategy.operands).all(|(&it, &to)| self.can_be(it, to))
                && zip(results, &strategy.results).all(gives)
                && !strategy.events[0].iter().any(|event| matches!(event, Event::Transfer { .. }))
        };
        let Some(strategy) = strategies.iter().find(fits) else { return false };
        zip(results, &strategy.results).for_each(|(&it, &made)| self.placed[it] = Some(made));
        true
    }

    fn hand_over(&mut self, from: usize, to: usize) -> bool {
        let Some(given) = self.placed[from] else { return false };
        let taken = self.placed[to].filter(|&it| it != Replicate).unwrap_or(given);
        self.placed[to] = Some(taken);
        self.can_be(from, taken) && self.flow.data[from].shape == self.flow.data[to].shape
    }

    /// Any replicated term but zero would be counted once for each half.
    fn can_be(&self, datum: usize, wanted: Placement) -> bool {
        self.placed[datum] == Some(wanted)
            || (wanted == Partial && self.flow.data[datum].number == Some(0.0))
    }
}
