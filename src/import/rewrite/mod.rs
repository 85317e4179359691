//! Turns what PyTorch recorded into what one would write for Oarlock. No pass changes a result.

mod canonical;
mod cross_entropy;
mod experts;
mod labels;
mod masks;
mod positions;
mod rewriter;
mod rotation;
mod row_lookup;
mod spelled_out;
mod unmerge;

use super::format::{Id, Kind, Program};
use rewriter::{Rewriter, pass};

pub(super) fn rewrite(program: &mut Program) {
    let Program { main, values, updates, .. } = program;
    let outputs = main.outputs.len();
    main.outputs.extend(updates.values());
    let rules: [fn(&mut Rewriter, &_) -> _; 9] = [
        canonical::rule,
        positions::identity_lookup,
        row_lookup::rule,
        spelled_out::rule,
        rotation::rule,
        masks::rule,
        experts::rule,
        cross_entropy::sum_and_count,
        unmerge::stacked_projections,
    ];
    for rule in rules {
        pass(main, values, &rule);
    }
    let wanted = unmerge::wanted_cuts(main, values);
    pass(main, values, &|rewriter, node| unmerge::rule(rewriter, node, &wanted));
    pass(main, values, &cross_entropy::fuse);
    updates.values_mut().zip(main.outputs.drain(outputs..)).for_each(|(it, new)| *it = new);
    store_as_used(program);
}

/// A parameter that is only ever seen with its dimensions split is stored so.
fn store_as_used(Program { weights, values, main, updates, .. }: &mut Program) {
    let mut seen_as: Vec<Vec<Option<Id>>> = vec![Vec::new(); values.len()];
    for node in &main.nodes {
        node.operands()
            .for_each(|id| seen_as[id].push((node.op == "view").then(|| node.results[0])));
    }
    for weight in weights.iter().filter(|it| it.kind != Kind::Buffer) {
        let uses = &seen_as[weight.value];
        let Some(&Some(first)) = uses.first() else { continue };
        let (own, seen) = (&values[weight.value], &values[first]);
        let is_split = seen.shape.len() > own.shape.len() && seen.shape.iter().all(|&it| it > 1);
        let is_state = weight.names.iter().any(|it| updates.contains_key(it))
            || main.outputs.iter().chain(updates.values()).any(|&it| it == weight.value);
        if is_split && !is_state && uses.iter().all(|it| it.is_some_and(|it| values[it] == *seen)) {
            values[weight.value] = seen.clone();
        }
    }
}
