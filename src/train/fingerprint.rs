//! Two numbers for each tensor of a tree, which tell it from other trees in any layout.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::agreement::gather;
use crate::errors::invalid;
use crate::{DType, Result, Tensor, Tree, World, stack};

/// Layouts and devices add in different orders, so sums may differ by this share of their size.
const TOLERANCE: f64 = 1e-4;

/// By path.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Fingerprint(BTreeMap<String, Leaf>);

#[derive(Clone, Serialize, Deserialize)]
struct Leaf {
    shape: Vec<usize>,
    /// The sum and the Euclidean norm, unless they are not finite.
    sums: Option<[f64; 2]>,
}

impl Fingerprint {
    /// Each rank measures its own copy of what is replicated.
    fn of(tree: &impl Tree) -> Result<Fingerprint> {
        let entry = |(path, leaf): (String, &Tensor)| {
            let values = leaf.detach().cast(DType::F32)?;
            let sums =
                stack(&[&values.sum_all()?, &values.sum_of_squares()?], 0)?.to_vec::<f64>()?;
            let sums = sums.iter().all(|it| it.is_finite()).then(|| [sums[0], sums[1].sqrt()]);
            Ok((path, Leaf { shape: leaf.shape().to_vec(), sums }))
        };
        tree.leaves().into_iter().map(entry).collect::<Result<_>>().map(Fingerprint)
    }

    pub fn not_finite(&self) -> Vec<String> {
        self.0
            .iter()
            .filter(|(_, leaf)| leaf.sums.is_none())
            .map(|(path, _)| path.clone())
            .collect()
    }

    /// Names the first tensor that differs.
    pub fn difference(&self, other: &Fingerprint) -> Option<String> {
        let differs = |path: &&String| match (self.0.get(*path), other.0.get(*path)) {
            (Some(own), Some(other)) => !own.is_like(other),
            _ => true,
        };
        let path = self.0.keys().chain(other.0.keys()).find(differs)?;
        Some(if path.is_empty() { "its tensor".into() } else { format!("`{path}`") })
    }

    /// That of a tree of which all ranks have equal copies. Otherwise all get the same error.
    pub fn agreed(world: &World, what: &str, tree: &impl Tree) -> Result<Fingerprint> {
        let fingerprint = Fingerprint::of(tree)?;
        let all = gather(world, &(world.rank() == 0).then(|| fingerprint.clone()))?;
        let own = all[0].as_ref().and_then(|first| fingerprint.difference(first));
        let differences = gather(world, &own)?;
        match differences.iter().enumerate().find_map(|(rank, it)| Some((rank, it.as_ref()?))) {
            None => Ok(fingerprint),
            Some((rank, tensor)) => Err(invalid(format!(
                "ranks disagree on {what}: {tensor} differs between ranks 0 and {rank}"
            ))),
        }
    }
}

impl Leaf {
    fn is_like(&self, other: &Leaf) -> bool {
        let is_close = |([sum, norm], [other_sum, other_norm]): ([f64; 2], [f64; 2])| {
            (sum - other_sum).abs() <= TOLERANCE * (sum.abs() + norm)
                && (norm - other_norm).abs() <= TOLERANCE * norm
        };
        self.shape == other.shape
            && self.sums.zip(other.sums).map_or(self.sums == other.sums, is_close)
    }
}
