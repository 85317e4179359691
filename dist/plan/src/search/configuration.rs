//! The meshes and numbers of micro-batches that are worth trying.

use oarlock_core::Result;

use super::{Request, Search};
use crate::{Axis, invalid};

pub(super) const PIPELINE: &str = "pipeline";

/// What is chosen before the placements.
#[derive(Clone)]
pub(super) struct Configuration {
    pub mesh: Vec<Axis>,
    pub micro_batches: usize,
    pub virtual_stages: usize,
}

impl Configuration {
    pub fn stages(&self) -> usize {
        stages(&self.mesh)
    }
}

impl Search<'_> {
    /// With the virtual stages that were asked for, or else with one for each rank.
    pub(super) fn configuration(&self, mesh: &[Axis], micro_batches: usize) -> Configuration {
        let virtual_stages = self.request.virtual_stages.filter(|_| stages(mesh) > 1).unwrap_or(1);
        Configuration { mesh: mesh.to_vec(), micro_batches, virtual_stages }
    }

    /// Every mesh with a pipeline or none, and up to two more axes of which the inner stays within
    /// a host; and a few numbers of micro-batches.
    pub(super) fn options(&mut self) -> Result<(Vec<Vec<Axis>>, Vec<usize>)> {
        let Request { ranks, cluster, .. } = self.request;
        let mut meshes = Vec::from_iter(self.request.mesh.clone());
        for stages in divisors(*ranks).filter(|_| self.request.mesh.is_none()) {
            let rest = ranks / stages;
            for inner in divisors(rest)
                .filter(|&it| it == 1 || (it < rest && it <= cluster.devices_per_host))
            {
                let axes = [(PIPELINE, stages), ("outer", rest / inner), ("inner", inner)];
                let kept = axes
                    .into_iter()
                    .filter(|&(name, size)| size > 1 || (name == "outer" && *ranks == 1));
                meshes
                    .push(kept.map(|(name, size)| Axis { name: name.to_owned(), size }).collect());
            }
        }
        // A loss that names placements of its own takes only meshes with so many axes.
        let first = self.op_graph(&meshes[0], 1);
        meshes.retain(|mesh| self.op_graph(mesh, 1).is_ok());
        let graph = meshes.first().map_or(first, |mesh| self.op_graph(mesh, 1))?;
        let rows = self.workload.rows().unwrap_or(1);
        let mut counts = vec![self.request.micro_batches.unwrap_or(1)];
        if self.request.micro_batches.is_none()
            && rows > 1
            && self.trace(&meshes[0])?.cut(rows).is_ok()
        {
            for count in divisors(rows) {
                counts.extend(
                    (count >= 2 * counts[counts.len() - 1] || count == rows).then_some(count),
                );
            }
        }
        meshes.retain(|mesh| stages(mesh) <= graph.segments || self.request.mesh.is_some());
        if meshes.is_empty() {
            let cause = "only meshes with a pipeline have as many axes as the loss's placements";
            return Err(invalid(format!(
                "{cause}, and it has too few layers for their stages; give the planner a mesh"
            )));
        }
        Ok((meshes, counts))
    }
}

pub(super) fn stages(mesh: &[Axis]) -> usize {
    mesh.iter().find(|axis| axis.name == PIPELINE).map_or(1, |axis| axis.size)
}

fn divisors(number: usize) -> impl Iterator<Item = usize> {
    (1..=number).filter(move |divisor| number.is_multiple_of(*divisor))
}
