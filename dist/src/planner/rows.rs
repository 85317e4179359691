//! Whether the rows of a batch are independent, so that micro-batches give the same result.

use oarlock_core::Placement::{self, Partial, Replicate, Shard};
use oarlock_core::sketch::{Flow, Operation, Probes, Strategy};
use oarlock_kernels::Event;

/// They are if two ranks, each with half of them and all of the parameters, need no transfer until
/// they add up their results. The first data of the flow are so many `parameters`, then `inputs`.
pub(super) fn are_independent(
    flow: &Flow,
    probes: &mut Probes,
    parameters: usize,
    inputs: usize,
) -> bool {
    let mut placed: Vec<Option<Placement>> = vec![None; flow.data.len()];
    placed[..parameters].fill(Some(Replicate));
    placed[parameters..parameters + inputs].fill(Some(Shard(0)));
    let rows = flow.data[parameters].shape[0];
    // Loops hand values back to earlier ops, and a replicated start may become sharded there.
    for _ in 0..2 * flow.handovers.len() + 2 {
        let before = placed.clone();
        let mut all_fit = true;
        for operation in flow.operations.iter().filter(|it| !it.operands.is_empty()) {
            let strategies = probes.strategies(flow, operation, 0, 2);
            let fitting = strategies.iter().find(|it| fits(flow, operation, it, &placed, rows));
            all_fit &= fitting.is_some();
            for (&datum, &placement) in
                operation.results.iter().zip(fitting.iter().flat_map(|it| &it.results))
            {
                placed[datum] = Some(placement);
            }
        }
        for &[from, to] in &flow.handovers {
            match (placed[from].or(flow.data[from].is_constant.then_some(Replicate)), placed[to]) {
                (given, None | Some(Replicate)) => placed[to] = given.or(placed[to]),
                (Some(given), Some(taken)) => all_fit &= given == taken || given == Replicate,
                (None, _) => {}
            }
        }
        if placed == before {
            // A predicate that is partial would differ between micro-batches, and no op takes one.
            return all_fit;
        }
    }
    false
}

fn fits(
    flow: &Flow,
    operation: &Operation,
    strategy: &Strategy,
    placed: &[Option<Placement>],
    rows: usize,
) -> bool {
    let takes = |(&datum, &wanted): (&usize, &Placement)| match placed[datum] {
        _ if flow.data[datum].is_constant => wanted != Partial,
        given => given == Some(wanted),
    };
    let keeps_rows = |(&datum, &placement): (&usize, &Placement)| match placement {
        Shard(dim) => flow.data[datum].shape[dim].is_multiple_of(rows),
        _ => true,
    };
    operation.operands.iter().zip(&strategy.operands).all(takes)
        && operation.results.iter().zip(&strategy.results).all(keeps_rows)
        && !strategy.events[0].iter().any(|event| matches!(event, Event::Transfer { .. }))
}
