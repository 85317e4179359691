//! Runs a function on the meta device, to learn what it would cost on real ones.

use std::collections::BTreeMap;

use oarlock_kernels::Event;

use super::{Action, Node, Timetable, Value, compile};
use crate::tensor::symbolic::SymInt;
use crate::tree::into_leaves;
use crate::{Result, Tensor, Tree};

/// A part of a training step. They are in the order of one stage with no pipeline.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    /// With the memory of the inputs.
    Before,
    /// The forward or the backward pass of one micro-batch.
    Pass {
        /// Its number.
        micro_batch: usize,
        /// Which of its passes.
        backward: bool,
    },
    /// The update.
    After,
}

/// What one rank of a stage spends in a phase.
#[derive(Debug, Clone, Copy, Default)]
pub struct PhaseCost {
    /// Its time, without the transfers that kernels hide.
    pub seconds: f64,
    /// The bytes that it receives.
    pub received: u64,
    /// Those of the graph, which every rank holds. The first stage has those of the whole mesh.
    pub nodes: usize,
    /// How many more bytes it holds at the end than at the start.
    pub growth: i64,
    /// How many more it holds at most.
    pub peak: i64,
}

/// Compiles and runs a function whose inputs are on the meta device, under the timetable of a
/// pipeline. Returns what the phases of each virtual stage cost, given the `seconds` of each event.
pub fn dry_run<I: Tree, O: Tree>(
    function: &dyn Fn(I) -> Result<O>,
    inputs: I,
    timetable: Timetable,
    seconds: &dyn Fn(Event) -> f64,
) -> Result<Vec<BTreeMap<Phase, PhaseCost>>> {
    let (compiled, ranks) = (compile(function), timetable.stages);
    let stages = ranks * timetable.virtual_stages;
    let function = compiled.function_for(&inputs)?;
    let mut arguments = into_leaves(inputs);
    let mesh = arguments[0].mesh().clone();
    let (world, device) = (mesh.world(), mesh.world().device());

    let mut ledger =
        Ledger { ranks, stages: vec![BTreeMap::new(); stages], buffers: BTreeMap::new() };
    for argument in arguments.iter().filter(|argument| argument.number().is_none()) {
        let piece = Tensor::piece(argument)?;
        ledger.allocate(
            argument.mesh().stage_index(),
            Phase::Before,
            piece.address(),
            piece.bytes(),
        );
    }
    arguments.push(SymInt::Known(0).tensor(&mesh));
    device.take_events();

    let (overlaps, mut timelines) =
        (world.communicator().overlaps(), vec![Timeline::default(); ranks]);
    let (mut phase, mut received) = (Phase::Before, world.bytes_received());
    let mut observe = |node: &Node, sender: Option<usize>| {
        phase = match node.task {
            Some(task) => Phase::Pass { micro_batch: task.micro_batch, backward: task.backward },
            None if phase == Phase::Before => phase,
            None => Phase::After,
        };
        let (stage, mut kernels, mut transfers) = (node.stage(), 0.0, 0.0);
        for event in device.take_events() {
            match event {
                Event::Allocate { address, bytes } => ledger.allocate(stage, phase, address, bytes),
                Event::Release { address } => ledger.release(phase, address),
                Event::Kernel { .. } => kernels += seconds(event),
                Event::Transfer { .. } => transfers += seconds(event),
            }
        }
        let bytes =
            world.bytes_received() - std::mem::replace(&mut received, world.bytes_received());
        // What a stage tells the whole mesh, it does not receive.
        let sender = sender.filter(|_| matches!(node.action, Action::Send));
        ledger.charge(stage, phase, |index, spent| {
            spent.seconds += timelines[index % ranks].advance(node, kernels, transfers, overlaps);
            spent.nodes += if index == stage.unwrap_or(0) { count(node) } else { 0 };
            spent.received +=
                if sender.is_some_and(|it| it % ranks == index % ranks) { 0 } else { bytes };
        });
    };
    function.program(false).run_observed(world, arguments, Some(&mut observe))?;
    Ok(ledger.stages)
}

fn count(node: &Node) -> usize {
    1 + node.blocks().flat_map(|block| &block.nodes).map(count).sum::<usize>()
}

/// A rank's kernels run one after another, and so do its transfers.
#[derive(Clone, Default)]
struct Timeline {
    now: f64,
    link_is_free: f64,
    /// When each collective that has started ends, by its first value.
    arrivals: BTreeMap<Value, f64>,
}

impl Timeline {
    /// Takes the seconds of a node's kernels and transfers, and returns by how much it delays the next.
    fn advance(&mut self, node: &Node, kernels: f64, transfers: f64, overlaps: bool) -> f64 {
        let before = self.now;
        if let Action::Wait = node.action {
            self.now = self.now.max(self.arrivals.remove(&node.operands[0]).unwrap_or(self.now));
        }
        self.now += kernels;
        if transfers > 0.0 {
            self.link_is_free = self.link_is_free.max(self.now) + transfers;
            match node.action {
                Action::Start { overlaps: true, .. } if overlaps => {
                    self.arrivals.insert(node.results[0].value, self.link_is_free);
                }
                _ => self.now = self.link_is_free,
            }
        }
        self.now - before
    }
}

struct Ledger {
    /// Along the pipeline.
    ranks: usize,
    stages: Vec<BTreeMap<Phase, PhaseCost>>,
    /// The stage and size of each.
    buffers: BTreeMap<usize, (Option<usize>, i64)>,
}

impl Ledger {
    /// What happens on the whole mesh happens once on every rank.
    fn charge(
        &mut self,
        stage: Option<usize>,
        phase: Phase,
        mut change: impl FnMut(usize, &mut PhaseCost),
    ) {
        for index in stage.map_or(0..self.ranks, |it| it..it + 1) {
            change(index, self.stages[index].entry(phase).or_default());
        }
    }

    fn allocate(&mut self, stage: Option<usize>, phase: Phase, address: usize, bytes: usize) {
        self.buffers.insert(address, (stage, bytes as i64));
        self.charge(stage, phase, |_, spent| {
            spent.growth += bytes as i64;
            spent.peak = spent.peak.max(spent.growth);
        });
    }

    fn release(&mut self, phase: Phase, address: usize) {
        if let Some((stage, bytes)) = self.buffers.remove(&address) {
            self.charge(stage, phase, |_, spent| spent.growth -= bytes);
        }
    }
}
