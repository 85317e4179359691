//! Runs a function on the meta device, to learn what it would cost on real ones.

use std::collections::{BTreeMap, BTreeSet};

use oarlock_kernels::Event;

use super::ledger::{Activations, BytesByKind, Ledger, MemoryKind, Phase, Source};
use super::{Action, Node, Timetable, Typed, Value, compile};
use crate::tensor::symbolic::SymInt;
use crate::tree::into_leaves;
use crate::{Result, Tensor, Tree};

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
    pub growth: BytesByKind,
    /// How many more it holds at most.
    pub peak: BytesByKind,
}

/// What a dry run finds.
#[derive(Debug, Clone, Default)]
pub struct StepCost {
    /// What the phases of each virtual stage cost.
    pub stages: Vec<BTreeMap<Phase, PhaseCost>>,
    /// What the first micro-batch keeps for its backward pass.
    pub activations: Vec<Activations>,
}

/// Compiles and runs a function whose inputs are on the meta device, under the timetable of a
/// pipeline. `kinds` are those of the inputs' first leaves, and the others count as activations.
/// `seconds` gives the time of each event.
pub fn dry_run<I: Tree, O: Tree>(
    function: &dyn Fn(I) -> Result<O>,
    (inputs, kinds): (I, &[MemoryKind]),
    timetable: Timetable,
    seconds: &dyn Fn(Event) -> f64,
) -> Result<StepCost> {
    let (compiled, ranks) = (compile(function), timetable.stages);
    let mut stages = vec![BTreeMap::<Phase, PhaseCost>::new(); ranks * timetable.virtual_stages];
    let function = compiled.function_for(&inputs)?;
    let (program, mut arguments) = (function.program(false), into_leaves(inputs));
    let mesh = arguments[0].mesh().clone();
    let (world, device) = (mesh.world(), mesh.world().device());
    // What happens on the whole mesh happens once on every rank.
    let charged = |stage: Option<usize>| stage.map_or(0..ranks, |it| it..it + 1);

    let (mut ledger, mut parameters) = (Ledger::default(), BTreeSet::new());
    for (index, argument) in arguments.iter().enumerate().filter(|it| it.1.number().is_none()) {
        let (piece, place) = (Tensor::piece(argument)?, argument.mesh().stage_index());
        let kind = kinds.get(index).copied().unwrap_or(MemoryKind::Activations);
        ledger.allocate(
            (place, Phase::Before),
            piece.address(),
            piece.bytes(),
            Source::Input(kind),
        );
        if kind == MemoryKind::Parameters {
            parameters.insert(program.block.params[index].value);
        }
    }
    arguments.push(SymInt::Known(0).tensor(&mesh));
    device.take_events();

    let (overlaps, mut timelines) =
        (world.communicator().overlaps(), vec![Timeline::default(); ranks]);
    let (mut phase, mut received) = (Phase::Before, world.bytes_received());
    let mut observe = |node: &Node, sender: Option<usize>| {
        phase = match node.task {
            Some(task) => Phase::Pass { micro_batch: task.micro_batch, backward: task.backward },
            // A pass ahead has no backward pass, and the step is still to come.
            None if matches!(phase, Phase::Before | Phase::Pass { backward: false, .. }) => {
                Phase::Before
            }
            None => Phase::After,
        };
        let (stage, mut kernels, mut transfers) = (node.stage(), 0.0, 0.0);
        let is_once = node.once || phase == Phase::Before;
        let copies_parameters = is_once && node.operands.iter().any(|it| parameters.contains(it));
        parameters.extend(node.values().filter(|_| copies_parameters));
        for event in device.take_events() {
            match event {
                Event::Allocate { address, bytes } => {
                    let source =
                        if copies_parameters { Source::Parameters } else { source_of(node, bytes) };
                    ledger.allocate((stage, phase), address, bytes, source)
                }
                Event::Release { address } => ledger.release(phase, address),
                Event::Kernel { .. } => kernels += seconds(event),
                Event::Transfer { .. } => transfers += seconds(event),
            }
        }
        let bytes =
            world.bytes_received() - std::mem::replace(&mut received, world.bytes_received());
        // What a stage tells the whole mesh, it does not receive.
        let sender = sender.filter(|_| matches!(node.action, Action::Send));
        for index in charged(stage) {
            let spent = stages[index].entry(phase).or_default();
            spent.seconds += timelines[index % ranks].advance(node, kernels, transfers, overlaps);
            spent.nodes += if index == stage.unwrap_or(0) { node.nested().len() } else { 0 };
            spent.received +=
                if sender.is_some_and(|it| it % ranks == index % ranks) { 0 } else { bytes };
        }
    };
    program.run_observed(world, arguments, Some(&mut observe))?;

    for (stage, phase, kind, bytes) in ledger.changes() {
        for index in charged(stage) {
            let spent = stages[index].entry(phase).or_default();
            spent.growth[kind] += bytes;
            spent.peak = spent.peak.max(spent.growth);
        }
    }
    Ok(StepCost { stages, activations: ledger.activations() })
}

/// Of several results, a buffer is taken to hold the one that is nearest in size.
fn source_of(node: &Node, bytes: usize) -> Source {
    let name = match &node.action {
        Action::Kernel { op, .. } => op.name(),
        Action::Move { .. } | Action::Start { .. } | Action::Wait => "reshard",
        Action::Send => "send",
        _ => "block",
    };
    let misfit = |Typed { spec, .. }: &&Typed| {
        let piece =
            (node.results.len() > 1 && spec.ty.shape.is_known()).then(|| spec.local_shape());
        piece.map_or(usize::MAX, |it| {
            bytes.abs_diff(it.iter().product::<usize>() * spec.ty.dtype.size())
        })
    };
    let held = node.results.iter().min_by_key(misfit).filter(|_| !node.once);
    held.map_or(Source::Other, |it| Source::Op(name, it.spec.clone()))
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
