//! A plan as one page, with no script and no outside resource.

use indicatif::HumanBytes;
use itertools::Itertools;
use oarlock_plan::{Activations, Axis, Interval, Parameter, Phase, Placements, PlanSpec};

use super::report::{Costed, Report};
use super::text;
use crate::{PipelineSchedule, Placement, Shape, Shard};

const MOST_RANKS_DRAWN: usize = 2048;
const MOST_RANKS_NUMBERED: usize = 64;
/// In pixels.
const LEAST_PIECE_DRAWN: f64 = 6.0;
/// Those that `page.css` has for the axes of a mesh.
const COLOURS: usize = 6;

pub(super) fn render(report: &Report) -> String {
    let style = include_str!("page.css");
    let (subject, title) = (escaped(&report.subject), escaped(&text::mesh(&report.chosen.spec)));
    let (figures, mesh) = (figures(report), mesh(report));
    let (memory, activations) = (memory(report), activations(report));
    let (timeline, layers) = (timeline(&report.chosen), layers(report));
    let caveat = report.chosen.spec.is_approximate.then(|| format!("<p>{}</p>", text::APPROXIMATE));
    let caveat = caveat.unwrap_or_default();
    format!(
        r#"<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Plan: {title}</title>
<style>{style}</style>
<h1>Plan: {title}</h1>
<p>{subject}</p>{caveat}
<h2>Predicted figures</h2>
{figures}
<h2>Memory at the peak</h2>
{memory}
<h2>Mesh</h2>
{mesh}
<h2>Timeline of a step</h2>
{timeline}
<h2>Activations</h2>
{activations}
<h2>Layers</h2>
{layers}
</html>
"#
    )
}

fn figures(report: &Report) -> String {
    let plans = Vec::from_iter(report.plans());
    let sizes = |plan @ Costed { prediction: it, .. }: &Costed| {
        let (speed, mfu) = (report.tokens_per_second(plan), report.mfu(plan));
        [it.step_seconds, speed, mfu, it.peak_bytes as f64, it.comm_bytes as f64]
    };
    let rows = each(&plans, |plan| {
        let cells = each(text::figures(report, plan).into_iter().enumerate(), |(column, text)| {
            let most = plans.iter().map(|it| sizes(it)[column]).fold(f64::MIN_POSITIVE, f64::max);
            let share = 100.0 * sizes(plan)[column] / most;
            format!(r#"<td>{text}<div class="bar" style="width:{share:.1}%"></div>"#)
        });
        let class = if report.fits(plan) { "fits" } else { "over" };
        let (mesh, count) = (escaped(&text::mesh(&plan.spec)), plan.spec.micro_batches);
        format!("<tr class=\"{class}\"><th>{}<td>{mesh}<td>{count}{cells}\n", plan.name)
    });
    format!(
        "<p>For each rank and step, with a limit of {}. The plain plans follow the first. {} {}</p>\n\
         <div class=\"wide\"><table class=\"plans\"><thead><tr><th>Plan<th>Mesh<th>Micro-batches<th>Step\
         <th>Tokens a second<th>MFU<th>Peak memory<th>Received<tbody>\n{rows}</table></div>",
        HumanBytes(report.memory_limit),
        text::peak(report),
        text::imbalance(report).unwrap_or_default()
    )
}

/// One bar of all kinds. It ends at the limit, unless that is too far to make the kinds out.
fn memory(report: &Report) -> String {
    let (peak, limit) = (report.chosen.prediction.peak_bytes, report.memory_limit);
    let end = peak.max(limit.min(peak.saturating_mul(4)));
    let percent = |bytes: u64| 100.0 * bytes as f64 / end as f64;
    let kinds = || report.memory().into_iter().enumerate();
    let parts = each(kinds(), |(index, (name, bytes))| {
        format!(
            r#"<i class="kind{index}" style="width:{:.2}%" title="{name}"></i>"#,
            percent(bytes)
        )
    });
    let legend = each(kinds(), |(index, (name, bytes))| {
        format!("<li><i class=\"kind{index}\"></i>{name} <b>{}</b>\n", HumanBytes(bytes))
    });
    let (mark, place) = match limit <= end {
        true => (format!(r#"<u style="left:{:.2}%"></u>"#, percent(limit)), "at the red line"),
        false => (String::new(), "beyond the end of the bar"),
    };
    format!(
        "<p>The fullest rank holds {}, which is {} of the limit. The limit is {place}.</p>\n\
         <div class=\"memory\">{parts}{mark}</div>\n<ul>{legend}</ul>",
        HumanBytes(peak),
        text::percent(peak as f64 / limit as f64)
    )
}

fn mesh(report: &Report) -> String {
    let spec = &report.chosen.spec;
    let rows = each(spec.mesh.iter().enumerate(), |(index, Axis { name, size })| {
        let (link, sharded) = (text::link(report, index), report.sharded_by(index));
        format!("<tr><th>{}<td>{size}<td>{link}<td>{sharded}\n", coloured(index, name))
    });
    let axes = Vec::from_iter(spec.mesh.iter().enumerate().filter(|(_, it)| it.size > 1));
    let class = if spec.ranks() <= MOST_RANKS_NUMBERED { "few" } else { "many" };
    format!(
        "<div class=\"wide\"><table><thead><tr><th>Axis<th>Ranks<th>Link<th>Shards<tbody>\n{rows}</table></div>\n\
         <p>A square is a rank, and a frame holds the ranks along one axis.</p>\n\
         <div class=\"mesh {class}\">{}</div>",
        ranks(&axes, 0, MOST_RANKS_DRAWN)
    )
}

/// Nested frames around the ranks from `first` on, of which there is room for so many.
fn ranks(axes: &[(usize, &Axis)], first: usize, room: usize) -> String {
    let Some((&(index, axis), inner)) = axes.split_first() else {
        return format!(r#"<b title="rank {first}">{first}</b>"#);
    };
    let stride: usize = inner.iter().map(|(_, axis)| axis.size).product();
    let drawn = axis.size.min((room / stride).max(1));
    let parts = each(0..drawn, |it| ranks(inner, first + it * stride, room));
    let rest = each((drawn < axis.size).then(|| axis.size - drawn), |it| format!("and {it} more"));
    format!("<div class=\"axis{}\">{parts}{rest}</div>\n", index % COLOURS)
}

fn timeline(Costed { spec, prediction, .. }: &Costed) -> String {
    let percent = |seconds: f64| 100.0 * seconds / prediction.step_seconds;
    let mut rows = vec![String::new(); spec.stages()];
    for &Interval { stage, phase, start, end } in &prediction.timeline {
        let (left, width) = (percent(start), percent(end - start));
        let (class, number) = match phase {
            Phase::Pass { micro_batch, backward: false } => ("forward", Some(micro_batch + 1)),
            Phase::Pass { micro_batch, backward: true } => ("backward", Some(micro_batch + 1)),
            Phase::Before | Phase::After => ("once", None),
        };
        let label = each(number.filter(|_| width > 1.8), |it| it.to_string());
        // Gaps between thin passes would look like waits.
        let gap = if width > 0.5 { " apart" } else { "" };
        rows[stage] += &format!(
            r#"<i class="{class}{gap}" style="left:{left:.3}%;width:{width:.3}%">{label}</i>"#
        );
    }
    let rows = each(rows.iter().enumerate(), |(stage, row)| {
        format!("<span>Stage {stage}</span><div class=\"track\">{row}</div>\n")
    });
    let ticks = each(0..=4, |quarter| {
        format!("<span>{}</span>", text::duration(prediction.step_seconds * quarter as f64 / 4.0))
    });
    let order = match spec.schedule {
        _ if spec.stages() == 1 => "one after the other",
        PipelineSchedule::OneForwardOneBackward if spec.virtual_stages > 1 => {
            "on each slice of a stage, in the order of interleaved 1F1B"
        }
        PipelineSchedule::OneForwardOneBackward => "in the order of 1F1B",
        PipelineSchedule::GPipe => "in the order of GPipe",
    };
    format!(
        "<p>Each micro-batch has a <i class=\"key forward\">forward</i> and a \
         <i class=\"key backward\">backward</i> pass, {order}. The update, some gathers and any pass for totals come \
         <i class=\"key once\">once a step</i>. In a gap, the stage waits. Recomputed segments: {}.</p>\n\
         <div class=\"timeline\">{rows}<span></span><div class=\"ticks\">{ticks}</div></div>",
        spec.recompute.len()
    )
}

fn activations(report: &Report) -> String {
    let spec = &report.chosen.spec;
    let cards = each(text::notable(&report.activations), |it| {
        let Activations { dtype, shape, count, expert_dim, .. } = it;
        let placements = Placements(it.placements.clone());
        format!(
            "<figure>{}<figcaption><b>{dtype}{shape}</b><br>{}<br>{count} &times; {} on a rank<br>from {}\
             </figcaption></figure>\n",
            cut_box(spec, shape, &placements),
            described(spec, &placements, *expert_dim),
            HumanBytes(it.bytes),
            escaped(&it.ops.join(", "))
        )
    });
    format!(
        "<p>What the backward pass of one micro-batch needs, kept or recomputed. The first dimension \
         runs down and the others across, and the shaded part is one rank's.</p>\n\
         <section><div>\n{cards}</div></section>"
    )
}

/// One layer, or several in a row that lie alike.
struct Layers<'a> {
    names: Vec<&'a str>,
    /// By their names within a layer.
    parameters: Vec<(&'a str, &'a Shape, &'a Parameter)>,
}

fn layers(report: &Report) -> String {
    let spec = &report.chosen.spec;
    let entries = report.parameters.iter().filter_map(|(path, shape)| {
        let (layer, name) = layer_and_name(path);
        Some((layer, (name, shape, spec.parameters.get(path)?)))
    });
    let mut all = Vec::<Layers>::new();
    for (layer, entries) in &entries.chunk_by(|(layer, _)| *layer) {
        let parameters = Vec::from_iter(entries.map(|(_, parameter)| parameter));
        match all.last_mut().filter(|last| last.parameters == parameters) {
            Some(last) => last.names.push(layer),
            None => all.push(Layers { names: vec![layer], parameters }),
        }
    }
    let sections = each(&all, |Layers { names, parameters }| {
        let last = each(names[1..].last(), |last| format!(" to {}", escaped(last)));
        let cards = each(parameters, |&(name, shape, it)| card(spec, name, shape, it));
        format!("<section><h3>{}{last}</h3><div>\n{cards}</div></section>\n", escaped(names[0]))
    });
    format!("<p>Each parameter as it is stored, drawn in the same way.</p>\n{sections}")
}

/// A layer's path ends with the first index, or else before the last name.
fn layer_and_name(path: &str) -> (&str, &str) {
    let cuts = || path.match_indices('.').map(|(dot, _)| (&path[..dot], &path[dot + 1..]));
    let ends_in_index = |(layer, _): &(&str, &str)| {
        layer.rsplit('.').next().is_some_and(|last| last.parse::<usize>().is_ok())
    };
    cuts().find(ends_in_index).or(cuts().next_back()).unwrap_or((path, path))
}

fn card(spec: &PlanSpec, name: &str, shape: &Shape, parameter: &Parameter) -> String {
    let Parameter { stored, compute, stage, .. } = parameter;
    let used = each((stored != compute).then_some(compute), |compute| {
        format!("<br>in use: {}{}", described(spec, compute, None), text::gathered(parameter))
    });
    let stage = each((spec.stages() > 1).then_some(stage), |it| format!(", stage {it}"));
    format!(
        "<figure>{}<figcaption><b>{}</b><br>{shape}{stage}<br>{}{used}</figcaption></figure>\n",
        cut_box(spec, shape, stored),
        escaped(name),
        described(spec, stored, None)
    )
}

/// Each axis cuts the piece that the earlier ones leave to the first rank.
fn cut_box(spec: &PlanSpec, shape: &Shape, placements: &Placements) -> String {
    let height = if shape.len() > 1 { 48.0 } else { 12.0 };
    let (mut piece, mut lines) = ([48.0, height], String::new());
    for (index, &placement) in placements.0.iter().enumerate() {
        let (Shard(dim), ranks @ 2..) = (placement, spec.mesh[index].size) else { continue };
        let side = usize::from(dim == 0 && shape.len() > 1);
        let room = (piece[side] / LEAST_PIECE_DRAWN) as usize;
        let count = ranks.min(room.max(2));
        piece[side] /= count as f64;
        let path = each(1..count, |cut| match (side, piece[side] * cut as f64) {
            (0, x) => format!("M{x:.1} 0V{:.1}", piece[1]),
            (_, y) => format!("M0 {y:.1}H{:.1}", piece[0]),
        });
        lines += &format!(r#"<path class="axis{}" d="{path}"/>"#, index % COLOURS);
    }
    let [across, down] = piece;
    format!(
        "<svg viewBox=\"-1 -1 50 50\" aria-hidden=\"true\">\
         <rect class=\"piece\" width=\"{across:.1}\" height=\"{down:.1}\"/>{lines}\
         <rect width=\"48\" height=\"{height}\"/></svg>"
    )
}

fn described(spec: &PlanSpec, placements: &Placements, expert_dim: Option<usize>) -> String {
    let line = |(index, &placement): (usize, &Placement)| {
        let axis = coloured(index, &spec.mesh[index].name);
        match placement {
            _ if spec.mesh[index].size == 1 => None,
            Shard(dim) if expert_dim == Some(dim) => Some(format!("with its experts along {axis}")),
            Shard(dim) => Some(format!("dimension {dim} cut by {axis}")),
            Placement::Partial => Some(format!("a partial sum along {axis}")),
            Placement::Replicate => None,
        }
    };
    let lines = Vec::from_iter(placements.0.iter().enumerate().filter_map(line));
    if lines.is_empty() { "whole".to_owned() } else { lines.join("<br>") }
}

fn coloured(axis: usize, name: &str) -> String {
    format!(r#"<em class="axis{}">{}</em>"#, axis % COLOURS, escaped(name))
}

fn each<T>(items: impl IntoIterator<Item = T>, markup: impl FnMut(T) -> String) -> String {
    items.into_iter().map(markup).collect()
}

/// Names go only between tags, never into attributes.
fn escaped(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
