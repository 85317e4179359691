//! A plan as tables for a terminal.

use std::time::Duration;

use indicatif::{HumanBytes, HumanCount};
use itertools::Itertools;
use oarlock_plan::{Activations, Axis, Parameter, Placements, PlanSpec};

use super::report::{Costed, Report};
use crate::Shape;

pub(super) const APPROXIMATE: &str = "The search was not exact: too many tensors meet each other, so some placements were not tried, \
 and a faster plan may exist.";

/// The characters of the bar for the whole memory limit.
const BAR: f64 = 40.0;

pub(super) fn render(report: &Report) -> String {
    let (spec, limit) = (&report.chosen.spec, HumanBytes(report.memory_limit));
    let tables =
        [axes(report), memory(report), activations(report), parameters(report)].join("\n\n");
    let interleaved = match spec.virtual_stages {
        1 => String::new(),
        count => format!(" The pipeline is interleaved, with {count} stages on each rank."),
    };
    let notes = [peak(report)].into_iter().chain(imbalance(report));
    let notes = Vec::from_iter(notes.chain(spec.is_approximate.then(|| APPROXIMATE.to_owned())));
    format!(
        "{}\nPredicted for each rank and step, with a limit of {limit}:\n\n{}\n\n{}\n\n{tables}\n\n\
         R is replicated, S1 is sharded on dimension 1, E lies with its experts and P is partial, for each axis of the mesh.\n\
         Activations are those of one micro-batch. Recomputed segments: {}.{interleaved}",
        report.subject,
        plans(report),
        notes.join("\n"),
        spec.recompute.len()
    )
}

fn plans(report: &Report) -> String {
    let plan = |plan @ Costed { name, spec, .. }: &Costed| {
        let outline = [name.to_string(), mesh(spec), spec.micro_batches.to_string()];
        [&outline[..], &figures(report, plan)].concat()
    };
    let heading =
        ["plan", "mesh", "micro-batches", "step", "tokens/s", "MFU", "peak memory", "received"];
    table(&heading, report.plans().map(plan))
}

fn axes(report: &Report) -> String {
    let axis = |(index, Axis { name, size }): (usize, &Axis)| {
        vec![name.clone(), size.to_string(), link(report, index).into(), report.sharded_by(index)]
    };
    table(
        &["axis", "ranks", "link", "shards"],
        report.chosen.spec.mesh.iter().enumerate().map(axis),
    )
}

fn memory(report: &Report) -> String {
    let (peak, limit) = (report.chosen.prediction.peak_bytes, report.memory_limit);
    let kind = |(name, bytes): (&str, u64)| {
        let bar = "#".repeat((BAR * bytes as f64 / peak.max(limit) as f64).round() as usize);
        let share = percent(bytes as f64 / limit as f64);
        vec![name.to_owned(), HumanBytes(bytes).to_string(), format!("{share:>6} {bar}")]
    };
    let kinds = report.memory().into_iter().chain([("total", peak)]);
    table(&["memory at the peak", "bytes", "of the limit"], kinds.map(kind))
}

fn activations(report: &Report) -> String {
    let group = |it: &Activations| {
        let placements = String::from(Placements(it.placements.clone()));
        let by_experts = it.expert_dim.map(|dim| format!("S{dim}"));
        let letter = |word| if Some(word) == by_experts.as_deref() { "E" } else { word };
        vec![
            it.ops.join(", "),
            it.count.to_string(),
            format!("{}{}", it.dtype, it.shape),
            placements.split(',').map(letter).join(","),
            HumanBytes(it.bytes).to_string(),
        ]
    };
    let heading = ["activations from", "count", "shape", "placed", "each, on a rank"];
    table(&heading, notable(&report.activations).map(group))
}

fn parameters(report: &Report) -> String {
    let group = |group: Group| {
        let Parameter { stored, compute, .. } = group.first.clone();
        let [first, last] = group.stages;
        let stages = if first == last { first.to_string() } else { format!("{first} to {last}") };
        vec![
            group.pattern,
            group.count.to_string(),
            group.shape.to_string(),
            stored.into(),
            String::from(compute) + gathered(group.first),
            stages,
        ]
    };
    table(
        &["parameters", "count", "shape", "stored", "computed", "stage"],
        groups(report).into_iter().map(group),
    )
}

/// Leaves out those that take less than a hundredth of the memory of all, such as indices.
pub(super) fn notable(all: &[Activations]) -> impl Iterator<Item = &Activations> {
    let bytes = |it: &Activations| it.bytes as f64 * it.count as f64;
    let least = all.iter().map(bytes).sum::<f64>() / 100.0;
    all.iter().filter(move |it| bytes(it) >= least)
}

/// What MFU is, in a sentence.
pub(super) fn peak(report: &Report) -> String {
    let [work, peak] = [report.model_flops, report.peak_flops].map(flops);
    format!(
        "MFU is the share of the peak, {peak}/s a rank, that goes to the model's {work} a step."
    )
}

pub(super) fn imbalance(report: &Report) -> Option<String> {
    let sentence = |it| {
        format!(
            "The busiest rank's experts are taken to get {it} times an even share of the tokens."
        )
    };
    report.imbalance.map(sentence)
}

pub(super) fn link(report: &Report, axis: usize) -> &'static str {
    if report.crosses_hosts(axis) { "between hosts" } else { "within a host" }
}

pub(super) fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

fn flops(count: f64) -> String {
    const PREFIXES: [&str; 7] = ["", "k", "M", "G", "T", "P", "E"];
    let power = (count.log(1e3) as usize).min(PREFIXES.len() - 1);
    format!("{:.1} {}FLOP", count / 1e3f64.powi(power as i32), PREFIXES[power])
}

pub(super) fn mesh(spec: &PlanSpec) -> String {
    spec.mesh.iter().map(|axis| format!("{}={}", axis.name, axis.size)).join(",")
}

/// The time of a step, the tokens in a second, the MFU, the peak memory and the bytes received.
pub(super) fn figures(report: &Report, plan: &Costed) -> [String; 5] {
    let (prediction, fit) = (&plan.prediction, if report.fits(plan) { "" } else { " (too much)" });
    [
        duration(prediction.step_seconds),
        HumanCount(report.tokens_per_second(plan).round() as u64).to_string(),
        percent(report.mfu(plan)),
        format!("{}{fit}", HumanBytes(prediction.peak_bytes)),
        HumanBytes(prediction.comm_bytes).to_string(),
    ]
}

pub(super) fn duration(seconds: f64) -> String {
    match seconds == 0.0 {
        true => "0".to_owned(),
        false => format!("{:.1?}", Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)),
    }
}

/// How often a parameter is brought to where it is computed.
pub(super) fn gathered(parameter: &Parameter) -> &'static str {
    match parameter.held {
        _ if parameter.stored == parameter.compute => "",
        true => " (once a step)",
        false => " (for each use)",
    }
}

/// Parameters that differ only in their layer and stage.
struct Group<'a> {
    pattern: String,
    shape: &'a Shape,
    first: &'a Parameter,
    count: usize,
    stages: [usize; 2],
}

fn groups(report: &Report) -> Vec<Group<'_>> {
    let mut groups = Vec::<Group>::new();
    for (path, shape) in &report.parameters {
        let Some(own) = report.chosen.spec.parameters.get(path) else { continue };
        let pattern =
            path.split('.').map(|it| if it.parse::<usize>().is_ok() { "*" } else { it }).join(".");
        let is_alike = |it: &&mut Group| {
            it.pattern == pattern
                && it.shape == shape
                && *it.first == Parameter { stage: it.first.stage, ..own.clone() }
        };
        match groups.iter_mut().find(is_alike) {
            Some(group) => (group.count, group.stages[1]) = (group.count + 1, own.stage),
            None => {
                groups.push(Group { pattern, shape, first: own, count: 1, stages: [own.stage; 2] })
            }
        }
    }
    groups
}

fn table(heading: &[&str], rows: impl Iterator<Item = Vec<String>>) -> String {
    let rows =
        Vec::from_iter([heading.iter().map(|it| it.to_string()).collect()].into_iter().chain(rows));
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let line = |row: &Vec<String>| {
        let cell = |(column, cell)| format!("{cell:0$}", width(column));
        row.iter().enumerate().map(cell).join("  ").trim_end().to_owned()
    };
    rows.iter().map(line).join("\n")
}
