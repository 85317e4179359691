//! The table from PyTorch's ops to ours, with a file for each family.

mod arithmetic;
mod attention;
mod channel_norms;
mod common;
mod conv;
mod creation;
mod cross_entropy;
mod experts;
mod functions;
mod images;
mod indexing;
mod layers;
mod losses;
mod movement;
mod numbers;
mod products;
mod recurrent;
mod reductions;
mod top_k;

use std::collections::BTreeMap;
use std::sync::LazyLock;

use super::entry::Entry;
pub(super) use experts::GROUPED_PRODUCTS;
pub(super) use layers::VIEWS;

const FAMILIES: &[&[Entry]] = &[
    // Large ops, which stay whole so that their own kernels and sharding rules apply.
    attention::ENTRIES,
    cross_entropy::ENTRIES,
    experts::ENTRIES,
    layers::ENTRIES,
    conv::ENTRIES,
    channel_norms::ENTRIES,
    products::ENTRIES,
    // The rest. Python decomposes what is missing here into these.
    arithmetic::ENTRIES,
    creation::ENTRIES,
    functions::ENTRIES,
    images::ENTRIES,
    indexing::ENTRIES,
    losses::ENTRIES,
    movement::ENTRIES,
    numbers::ENTRIES,
    recurrent::ENTRIES,
    reductions::ENTRIES,
];

pub(super) static TABLE: LazyLock<BTreeMap<&str, &Entry>> = LazyLock::new(|| entries().collect());

fn entries() -> impl Iterator<Item = (&'static str, &'static Entry)> {
    let all = FAMILIES.iter().copied().flatten();
    all.flat_map(|entry| entry.names().map(move |name| (name, entry)))
}

#[test]
fn no_op_has_two_entries() {
    let repeated = entries().filter(|(name, entry)| !std::ptr::eq(TABLE[name], *entry));
    assert_eq!(Vec::from_iter(repeated.map(|it| it.0)), [""; 0]);
}
