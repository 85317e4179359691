//! Orders the work of micro-batches so that the stages of a pipeline are busy at once.
//!
//! All ranks walk the same list of nodes, and skip those of other stages. So no order can deadlock,
//! and this one only decides who waits.

use std::collections::BTreeMap;

use super::{Action, Block, Node, Value};

/// The order in which each stage of a pipeline takes the micro-batches.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum PipelineSchedule {
    /// A backward pass follows each forward pass as soon as it can, so a stage keeps the
    /// activations of at most as many micro-batches as there are stages.
    #[default]
    OneForwardOneBackward,
    /// All forward passes, and then all backward passes.
    GPipe,
}

/// When each stage of a pipeline takes each pass of each micro-batch.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Timetable {
    /// Their order.
    pub schedule: PipelineSchedule,
    /// How many ranks lie along the pipeline.
    pub stages: usize,
    /// How many slices of the model each of them has.
    pub virtual_stages: usize,
    /// How many micro-batches there are.
    pub micro_batches: usize,
}

/// One pass of one micro-batch.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Task {
    pub timetable: Timetable,
    pub micro_batch: usize,
    pub backward: bool,
}

impl Timetable {
    /// Orders the passes. What a stage needs of its neighbour was made one tick earlier. With one
    /// forward and one backward, two neighbours then have something for each other at the same tick.
    ///
    /// `stage` counts the slices of an interleaved pipeline. A rank takes as many micro-batches as
    /// there are ranks through each of its slices in turn, as in Megatron-LM.
    pub fn tick(&self, stage: usize, micro_batch: usize, backward: bool) -> usize {
        let Timetable { schedule, stages, virtual_stages, micro_batches } = *self;
        let (rank, slice) = (stage % stages, (stage / stages).min(virtual_stages - 1));
        // How many passes of this direction a rank has made before.
        let turn =
            |it: usize, slice: usize| (it / stages * virtual_stages + slice) * stages + it % stages;
        let own = turn(micro_batch, if backward { virtual_stages - 1 - slice } else { slice });
        let (warm_up, last) =
            ((virtual_stages - 1) * stages, turn(micro_batches - 1, virtual_stages - 1));
        let place = if backward { 2 * stages - 1 - rank } else { rank };
        // Only while the two directions alternate does a pass come every other tick.
        place
            + own
            + match (schedule, backward) {
                (PipelineSchedule::OneForwardOneBackward, false) => own.saturating_sub(warm_up),
                (PipelineSchedule::OneForwardOneBackward, true) => {
                    warm_up + own.min(last - warm_up)
                }
                (PipelineSchedule::GPipe, false) => 0,
                (PipelineSchedule::GPipe, true) => last,
            }
    }
}

impl Node {
    /// A loop or a branch may have results on several, and counts to the latest.
    pub(super) fn stage(&self) -> Option<usize> {
        self.results.iter().filter_map(|it| it.spec.layout.mesh.stage_index()).max()
    }

    /// Whether a rank goes straight from one node to the other. In a pipeline, other micro-batches
    /// come between the passes of one.
    pub(super) fn is_in_pass_of(&self, other: &Node) -> bool {
        self.stage() == other.stage()
            && (self.task == other.task || !self.is_staged() && !other.is_staged())
    }

    fn is_staged(&self) -> bool {
        self.task.is_some_and(|task| task.timetable.stages > 1)
    }
}

/// Sorts the nodes of a micro-batch by the turns of their stages. A node never passes one that it
/// uses. The executor then interleaves the micro-batches.
pub(super) fn schedule(block: &mut Block) {
    for run in block.nodes.chunk_by_mut(|a, b| a.is_staged() && b.is_staged()) {
        let Some(timetable) = run[0].task.map(|it| it.timetable).filter(|_| run.len() > 1) else {
            continue;
        };
        // A tick has an even time for its work, and an odd one for what that sends on.
        let mut ready = BTreeMap::<Value, (usize, Option<usize>)>::new();
        let mut time = |node: &Node| {
            let made = || node.uses().filter_map(|value| ready.get(&value).copied());
            let earliest = made().map(|(time, _)| time).max().unwrap_or(0);
            let time = match (&node.action, node.task.zip(node.stage())) {
                (Action::Send, _) if made().all(|(_, stage)| stage.is_none()) => earliest,
                (Action::Send, _) => earliest | 1,
                (_, Some((task, stage))) => {
                    let own = 2 * timetable.tick(stage, task.micro_batch, task.backward) + 2;
                    own.max(earliest.next_multiple_of(2))
                }
                _ => earliest.next_multiple_of(2),
            };
            ready.extend(node.values().map(|value| (value, (time, node.stage()))));
            time
        };
        let mut timed = Vec::from_iter(run.iter().map(|node| (time(node), node.clone())));
        timed.sort_by_key(|(time, _)| *time);
        run.iter_mut().zip(timed).for_each(|(slot, (_, node))| *slot = node);
    }
}

/// Makes one node of sends that follow each other, so that both ways of a link are used at once.
pub(super) fn join_sends(block: &mut Block) {
    let dtype = |node: &Node| node.results[0].spec.ty.dtype;
    for node in std::mem::take(&mut block.nodes) {
        let both_send =
            |last: &&mut Node| matches!((&last.action, &node.action), (Action::Send, Action::Send));
        match block.nodes.last_mut().filter(both_send) {
            Some(last)
                if (dtype(last), last.once) == (dtype(&node), node.once)
                    && !last.values().any(|it| node.operands.contains(&it)) =>
            {
                last.operands.extend(node.operands);
                last.results.extend(node.results);
            }
            _ => block.nodes.push(node),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::{PipelineSchedule, Timetable};

    #[test]
    fn each_pass_follows_the_one_it_needs_and_has_its_rank_to_itself() {
        let sizes = (2..5).flat_map(|s| (1..4).flat_map(move |v| (1..10).map(move |m| [s, v, m])));
        for [stages, virtual_stages, micro_batches] in sizes {
            for schedule in [PipelineSchedule::OneForwardOneBackward, PipelineSchedule::GPipe] {
                let timetable = Timetable { schedule, stages, virtual_stages, micro_batches };
                let (slices, mut taken) = (0..stages * virtual_stages, BTreeSet::new());
                let passes =
                    slices.clone().map(|it| (it, false)).chain(slices.rev().map(|it| (it, true)));
                for micro_batch in 0..micro_batches {
                    let turn = |(stage, backward)| {
                        (timetable.tick(stage, micro_batch, backward), stage % stages)
                    };
                    let turns = Vec::from_iter(passes.clone().map(turn));
                    assert!(turns.is_sorted_by(|a, b| a.0 < b.0), "{timetable:?}: {turns:?}");
                    assert!(turns.into_iter().all(|it| taken.insert(it)), "{timetable:?}");
                }
            }
        }
    }
}
