//! What a plan costs, from a dry run of its lowered graph.

use std::collections::{BTreeMap, BTreeSet};

use itertools::{Itertools, iproduct};
use oarlock_core::Result;
use oarlock_core::planning::{
    Activations, BytesByKind, MemoryKind, Phase, StepCost, Timetable, meta_world,
};
use serde::Serialize;

use super::{Cluster, Processor};
use crate::{DryRun, PlanSpec, Step};

/// The cost of one training step.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Prediction {
    /// Its time.
    pub step_seconds: f64,
    /// The most memory that any rank has in use.
    pub peak_bytes: u64,
    /// The most tensor bytes that any rank receives.
    pub comm_bytes: u64,
    /// When each stage works on each pass.
    #[serde(skip)]
    pub timeline: Vec<Interval>,
    /// What `peak_bytes` are made of.
    pub memory: Memory,
    /// What a micro-batch keeps for its backward pass, with the first rank's bytes.
    #[serde(skip)]
    pub activations: Vec<Activations>,
}

/// The bytes that the fullest rank holds at its peak.
#[derive(Debug, Clone, Copy, Serialize)]
#[non_exhaustive]
pub struct Memory {
    /// With the copies that a step keeps of them, gathered or in 16 bits.
    pub parameters: u64,
    /// Those that exist by then.
    pub gradients: u64,
    /// Such as Adam's moments.
    pub optimizer_state: u64,
    /// The batch, and what forward passes have left for their backward passes.
    pub activations: u64,
    /// The buffers of transfers, and all else that does not outlive its pass.
    pub temporaries: u64,
    /// What is not tensors: the process or the GPU's context, and the allocator's gaps.
    pub reserve: u64,
}

impl Memory {
    fn new(tensors: BytesByKind, peak_bytes: u64) -> Memory {
        let bytes = |kind| tensors[kind].max(0) as u64;
        Memory {
            parameters: bytes(MemoryKind::Parameters),
            gradients: bytes(MemoryKind::Gradients),
            optimizer_state: bytes(MemoryKind::OptimizerState),
            activations: bytes(MemoryKind::Activations),
            temporaries: bytes(MemoryKind::Temporaries),
            reserve: peak_bytes.saturating_sub(tensors.total() as u64),
        }
    }
}

/// When a stage works on a phase.
#[derive(Debug, Clone)]
pub struct Interval {
    /// The stage, counted by its ranks if the pipeline is interleaved.
    pub stage: usize,
    /// What it works on.
    pub phase: Phase,
    /// Seconds from the start of the step.
    pub start: f64,
    /// Likewise, when it is done.
    pub end: f64,
}

/// In a stage with more ranks, the first stands for all.
const RANKS_RUN: usize = 8;
/// Where the dry runs of a stage's ranks would have more parameters in all their bodies, the first
/// and the last stand for all.
const PARAMETERS_RUN: usize = 4000;

/// The ranks of a stage that get a dry run for a final prediction. The first has the largest pieces,
/// but the last may have the most to gather.
pub(crate) fn ranks_run(spec: &PlanSpec) -> Vec<usize> {
    match spec.ranks() / spec.stages() {
        ranks if ranks == 1 || ranks > RANKS_RUN => vec![0],
        ranks if ranks * spec.bodies() * spec.parameters.len() > PARAMETERS_RUN => {
            vec![0, ranks - 1]
        }
        ranks => (0..ranks).collect(),
    }
}

pub(crate) fn predict(
    step: &dyn Step,
    cluster: &Cluster,
    imbalance: f64,
    spec: &PlanSpec,
    is_final: bool,
) -> Result<Prediction> {
    let (stages, ranks, device) = (spec.stages(), spec.ranks(), &cluster.device);
    let after = spec.pipeline_axis().map_or(&[][..], |axis| &spec.mesh[axis + 1..]);
    let stride: usize = after.iter().map(|axis| axis.size).product();
    let on_rank = |within_stage: usize| -> Result<Prediction> {
        let rank = within_stage / stride * stride * stages + within_stage % stride;
        let plan =
            spec.on(&meta_world(rank, ranks, device.is_host(), device.overlaps, imbalance))?;
        let cost = step.dry_run(&DryRun { plan, seconds: &|event| cluster.seconds(event) })?;
        Ok(simulate(device, cost, spec.timetable()))
    };
    let mut worst = on_rank(0)?;
    if !is_final {
        return Ok(worst);
    }
    for rank in ranks_run(spec).into_iter().filter(|&it| it != 0) {
        let own = on_rank(rank)?;
        if own.peak_bytes > worst.peak_bytes {
            (worst.peak_bytes, worst.memory) = (own.peak_bytes, own.memory);
        }
        worst.comm_bytes = worst.comm_bytes.max(own.comm_bytes);
    }
    Ok(worst)
}

/// Plays the phases of all stages in the order of the timetable. Of micro-batches that are alike,
/// the dry run has only the first.
fn simulate(device: &Processor, cost: StepCost, timetable: Timetable) -> Prediction {
    let StepCost { stages: spent, activations } = cost;
    let (stages, ranks, micro_batches) = (spent.len(), timetable.stages, timetable.micro_batches);
    let passes = iproduct!(0..stages, 0..micro_batches, [false, true])
        .sorted_by_key(|&(stage, it, backward)| timetable.tick(stage, it, backward))
        .map(|(stage, micro_batch, backward)| (stage, Phase::Pass { micro_batch, backward }));
    let all = |phase| (0..stages).map(move |stage| (stage, phase));
    let order = all(Phase::Before).chain(passes).chain(all(Phase::After));

    let (mut clocks, mut received) = (vec![0f64; ranks], vec![0; ranks]);
    let (mut held, mut peak) = (vec![BytesByKind::default(); ranks], BytesByKind::default());
    // When each pass of each micro-batch left the last stage that it has been on.
    let (mut ends, mut timeline, mut last_pass) = (vec![[0.0; 2]; micro_batches], Vec::new(), 0f64);
    let nodes: usize = spent.iter().flat_map(BTreeMap::values).map(|it| it.nodes).sum();
    let micro_batch_of = |phase: &Phase| match phase {
        Phase::Pass { micro_batch, .. } => Some(*micro_batch),
        Phase::Before | Phase::After => None,
    };
    let firsts: BTreeSet<_> =
        spent.iter().flat_map(BTreeMap::keys).filter_map(micro_batch_of).collect();
    for (stage, phase) in order {
        let (run, ready) = match phase {
            Phase::Pass { micro_batch, backward } => {
                let earlier = firsts.range(..=micro_batch).next_back().copied();
                let run = Phase::Pass { micro_batch: earlier.unwrap_or(0), backward };
                (run, ends[micro_batch][usize::from(backward)])
            }
            // The update waits for the norm of all gradients.
            Phase::After => (phase, last_pass),
            Phase::Before => (phase, 0.0),
        };
        let rank = stage % ranks;
        let own = spent[stage].get(&run).copied().unwrap_or_default();
        let start = clocks[rank].max(ready);
        clocks[rank] = start + own.seconds;
        last_pass = if phase == Phase::After { last_pass } else { last_pass.max(clocks[rank]) };
        peak = peak.max(held[rank] + own.peak);
        held[rank] = held[rank] + own.growth;
        received[rank] += own.received;
        if let Phase::Pass { micro_batch, backward } = phase {
            ends[micro_batch][usize::from(backward)] = clocks[rank];
        }
        timeline.push(Interval { stage: rank, phase, start, end: clocks[rank] });
    }
    let besides = device.reserved_bytes + nodes as f64 * device.node_bytes;
    let peak_bytes = (peak.total() as f64 * device.fragmentation() + besides) as u64;
    Prediction {
        step_seconds: clocks.into_iter().fold(0.0, f64::max),
        peak_bytes,
        comm_bytes: received.into_iter().max().unwrap_or(0),
        timeline,
        memory: Memory::new(peak, peak_bytes),
        activations,
    }
}
