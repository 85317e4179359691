//! Chooses the configurations to try. There are too many for all, so it starts from a few plain
//! ones, and goes on from the best of those to their neighbours for as long as that helps.

use itertools::Itertools;
use oarlock_core::Result;

use super::Search;
use super::configuration::{Configuration, Space};
use super::fit::{Candidate, RecomputePolicy, VIRTUAL_STAGES};
use super::verify::MARGIN;

/// From how many plain configurations it climbs, and by how much they may trail the best.
const STARTS: usize = 3;
const START_MARGIN: f64 = 1.5;
/// How many neighbours it tries from each of them, at most.
const MOST_NEIGHBOURS: usize = 40;
/// The share of the time that one more axis must save.
const WORTH_AN_AXIS: f64 = 0.01;

struct Climb<'s, 'a> {
    search: &'s mut Search<'a>,
    budget: f64,
    /// The seconds of a step if the ranks could share all work at no cost.
    ideal: f64,
    tried: Vec<Configuration>,
    found: Vec<Candidate>,
}

impl Search<'_> {
    /// Plans whose tensors are estimated to fit in `budget` bytes, the best first.
    pub(super) fn candidates(&mut self, space: &Space, budget: f64) -> Result<Vec<Candidate>> {
        let work: f64 = self.segment_seconds(&space.meshes[0])?.iter().sum();
        let ideal = work / self.request.ranks as f64;
        let mut climb = Climb { search: self, budget, ideal, tried: Vec::new(), found: Vec::new() };
        for mesh in &space.meshes {
            for count in space.likely_counts(mesh) {
                let cutoff = climb.found.iter().map(score).fold(f64::INFINITY, f64::min);
                if climb.attempt(&Configuration::new(mesh, count), cutoff * START_MARGIN)?.is_some()
                {
                    break;
                }
            }
        }
        for start in climb.ranked().into_iter().take(STARTS) {
            climb.ascend(space, start)?;
        }
        Ok(climb.ranked())
    }
}

impl Climb<'_, '_> {
    fn ascend(&mut self, space: &Space, mut here: Candidate) -> Result<()> {
        let most = self.tried.len() + MOST_NEIGHBOURS;
        'step: loop {
            for next in space.neighbours(&here.configuration, here.wanted_bytes.is_some()) {
                let found = self.attempt(&next, score(&here) * MARGIN)?;
                if self.tried.len() >= most {
                    break;
                }
                if let Some(better) = found.filter(|it| score(it) < score(&here)) {
                    here = better;
                    continue 'step;
                }
            }
            return Ok(());
        }
    }

    /// The plan for a configuration that is new, if one fits and takes under `cutoff` seconds.
    fn attempt(&mut self, configuration: &Configuration, cutoff: f64) -> Result<Option<Candidate>> {
        let most = VIRTUAL_STAGES[VIRTUAL_STAGES.len() - 1];
        let slices =
            configuration.micro_batches * self.search.request.virtual_stages.unwrap_or(most);
        let bubble = (configuration.stages() - 1) as f64 / slices as f64;
        if self.tried.contains(configuration)
            || self.ideal * (1.0 + bubble) > cutoff
            || self.search.trace(&configuration.mesh).is_err()
        {
            return Ok(None);
        }
        self.tried.push(configuration.clone());
        let found = self.search.fit(configuration, RecomputePolicy::ToFit(self.budget), cutoff)?;
        self.found.extend(found.clone());
        Ok(found)
    }

    fn ranked(&self) -> Vec<Candidate> {
        self.found.iter().cloned().sorted_by(|a, b| score(a).total_cmp(&score(b))).collect()
    }
}

fn score(candidate: &Candidate) -> f64 {
    let more_axes = candidate.configuration.mesh.len() - 1;
    candidate.arrangement.seconds * (1.0 + WORTH_AN_AXIS * more_axes as f64)
}
