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
    /// How many stages there are.
    pub stages: usize,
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
    pub fn tick(&self, stage: usize, micro_batch: usize, backward: bool) -> usize {
        let place = if backward { 2 * self.stages - 1 - stage } else { stage };
        match self.schedule {
            PipelineSchedule::OneForwardOneBackward => place + 2 * micro_batch,
            PipelineSchedule::GPipe => {
                place + micro_batch + if backward { self.micro_batches - 1 } else { 0 }
            }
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
