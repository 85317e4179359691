//! The meshes and numbers of micro-batches to start from, and the steps from one to the next.

use itertools::Itertools;
use oarlock_core::Result;

use super::{Request, Search};
use crate::{Axis, invalid};

pub(super) const PIPELINE: &str = "pipeline";

/// Besides the pipeline: one for each of `data`, `fsdp`, `context`, `expert` and `tensor`.
const MOST_AXES: usize = 5;

/// What is chosen before the placements.
#[derive(Clone, PartialEq)]
pub(super) struct Configuration {
    pub mesh: Vec<Axis>,
    pub micro_batches: usize,
}

/// The configurations that a request leaves open.
pub(super) struct Space {
    /// The meshes to start from.
    pub meshes: Vec<Vec<Axis>>,
    /// The numbers of micro-batches, in rising order.
    pub counts: Vec<usize>,
    /// `None` if the mesh is given.
    most_stages: Option<usize>,
    rows: usize,
}

impl Configuration {
    pub fn new(mesh: &[Axis], micro_batches: usize) -> Configuration {
        Configuration { mesh: mesh.to_vec(), micro_batches }
    }

    pub fn stages(&self) -> usize {
        stages(&self.mesh)
    }
}

impl Search<'_> {
    /// It starts with each number of stages, and the other ranks on one axis or on two. The inner of
    /// two is as long as it can be within a host.
    pub(super) fn space(&mut self) -> Result<Space> {
        let Request { ranks, cluster, mesh: given, .. } = self.request;
        let mut meshes = Vec::from_iter(given.clone());
        for stages in divisors(*ranks).filter(|_| given.is_none()) {
            let rest = ranks / stages;
            let inner =
                divisors(rest).filter(|&it| 1 < it && it < rest && it <= cluster.devices_per_host);
            meshes.extend(
                [1].into_iter().chain(inner.last()).map(|it| mesh(&[stages, rest / it, it])),
            );
        }
        // A loss that names placements of its own takes only meshes with so many axes.
        let first = meshes[0].clone();
        meshes.retain(|mesh| self.trace(mesh).is_ok());
        let whole = Configuration::new(meshes.first().unwrap_or(&first), 1);
        let segments = self.factor_graph(&whole)?.first_alike.len();
        let rows = self.workload.rows().unwrap_or(1);
        let mut counts = vec![self.request.micro_batches.unwrap_or(1)];
        if self.request.micro_batches.is_none() && rows > 1 && self.cut(&whole.mesh, rows).is_ok() {
            for count in divisors(rows) {
                counts.extend(
                    (count >= 2 * counts[counts.len() - 1] || count == rows).then_some(count),
                );
            }
        }
        meshes.retain(|mesh| stages(mesh) <= segments || given.is_some());
        if meshes.is_empty() {
            let cause = "only meshes with a pipeline have as many axes as the loss's placements";
            return Err(invalid(format!(
                "{cause}, and it has too few layers for their stages; give the planner a mesh"
            )));
        }
        Ok(Space { meshes, counts, most_stages: given.is_none().then_some(segments), rows })
    }
}

impl Space {
    /// The numbers of micro-batches to try on a mesh until one fits. A pipeline wants many, but each
    /// with a row for every rank of a stage, or else of its outer axis.
    pub fn likely_counts(&self, mesh: &[Axis]) -> Vec<usize> {
        let sizes = || mesh.iter().filter(|it| it.name != PIPELINE).map(|it| it.size);
        let most = |sharers: usize| {
            let mut counts = self.counts.iter().copied();
            counts.rfind(|count| count * sharers <= self.rows).unwrap_or(self.counts[0])
        };
        let fullest = [sizes().product(), sizes().next().unwrap_or(1), 1].map(most);
        let counts = [self.counts[0]].into_iter().chain(fullest).dedup();
        let enough = if stages(mesh) > 1 { (2 * stages(mesh)).min(most(1)) } else { 1 };
        counts.filter(|&count| count >= enough).collect()
    }

    /// Those one step away: with fewer or more micro-batches, with a prime factor moved from an axis
    /// to the next, or with one split off an axis.
    pub fn neighbours(&self, from: &Configuration, wants_memory: bool) -> Vec<Configuration> {
        let count = from.micro_batches;
        let fewer = self.counts.iter().rfind(|&&it| it < count);
        let more =
            self.counts.iter().find(|&&it| it > count && (wants_memory || from.stages() > 1));
        let mut all = Vec::from_iter(
            fewer.into_iter().chain(more).map(|&it| Configuration::new(&from.mesh, it)),
        );
        let Some(most_stages) = self.most_stages else { return all };

        let others = from.mesh.iter().filter(|it| it.name != PIPELINE).map(|it| it.size);
        let mut sizes = Vec::from_iter([from.stages()].into_iter().chain(others));
        sizes.resize(sizes.len().max(2), 1);
        let mut shapes = Vec::new();
        for (giver, taker) in (1..sizes.len()).flat_map(|it| [(it - 1, it), (it, it - 1)]) {
            for prime in primes(sizes[giver]) {
                let mut shape = sizes.clone();
                (shape[giver], shape[taker]) = (shape[giver] / prime, shape[taker] * prime);
                shapes.push(shape);
            }
        }
        for axis in (1..sizes.len()).filter(|_| sizes.len() <= MOST_AXES) {
            for prime in primes(sizes[axis]).filter(|&it| it < sizes[axis]) {
                for parts in [[sizes[axis] / prime, prime], [prime, sizes[axis] / prime]] {
                    shapes.push([&sizes[..axis], &parts, &sizes[axis + 1..]].concat());
                }
            }
        }
        for shape in shapes.into_iter().filter(|it| it[0] <= most_stages) {
            // A rank's share of a micro-batch stays as it was.
            let count = self.counts.iter().rfind(|&&it| it * sizes[0] <= count * shape[0]);
            all.push(Configuration::new(&mesh(&shape), *count.unwrap_or(&self.counts[0])));
        }
        all
    }
}

/// The first size is the pipeline's. Axes of one rank are left out, unless that is the only rank.
fn mesh(sizes: &[usize]) -> Vec<Axis> {
    let pipeline = (sizes[0] > 1).then(|| Axis { name: PIPELINE.to_owned(), size: sizes[0] });
    let mut others = Vec::from_iter(sizes[1..].iter().copied().filter(|&it| it > 1));
    others.extend((pipeline.is_none() && others.is_empty()).then_some(1));
    let axis = |(index, size)| Axis { name: format!("axis{index}"), size };
    pipeline.into_iter().chain(others.into_iter().enumerate().map(axis)).collect()
}

fn stages(mesh: &[Axis]) -> usize {
    mesh.iter().find(|axis| axis.name == PIPELINE).map_or(1, |axis| axis.size)
}

fn divisors(number: usize) -> impl Iterator<Item = usize> {
    (1..=number).filter(move |divisor| number.is_multiple_of(*divisor))
}

fn primes(number: usize) -> impl Iterator<Item = usize> {
    divisors(number).filter(|&it| divisors(it).nth(1) == Some(it))
}
