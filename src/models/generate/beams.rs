//! Beam search, with the results that `transformers` gives by default: a length penalty of one, and
//! a stop when the best open text, as it stands, would displace none of the finished ones.

use super::history::{History, PROMPT};
use super::options::Generation;
use super::search::{Choice, Search, largest};
use crate::{DType, Mesh, Result, Tensor, Tree, concat};

/// The score of a place that holds no text.
const VACANT: f64 = f64::NEG_INFINITY;

#[derive(Clone, Tree)]
pub(super) struct Beams {
    /// One for each row of the cache, scored by the sum of their log-probabilities.
    open: Texts,
    /// Scored by the mean.
    finished: Texts,
    width: usize,
}

/// Texts by their last nodes in the history.
#[derive(Clone, Tree)]
struct Texts {
    nodes: Tensor,
    scores: Tensor,
}

impl Beams {
    pub fn new(mesh: &Mesh, width: usize) -> Result<Beams> {
        let texts = |count: usize, score: f64| -> Result<Texts> {
            let (nodes, scores) = (mesh.replicated().full([count], PROMPT)?, score as f32);
            Ok(Texts { nodes, scores: mesh.replicated().full([count], scores)? })
        };
        Ok(Beams { open: texts(1, 0.0)?, finished: texts(width, VACANT)?, width })
    }
}

impl Search for Beams {
    fn choose(
        &mut self,
        log_probabilities: &Tensor,
        history: &mut History,
        generation: &Generation,
    ) -> Result<Choice> {
        // Enough candidates to fill the beams even if each offers every end of text.
        let wanted = self.width * (1 + generation.end_of_text.len());
        // Only each row's best can be among them, so only those leave a sharded vocabulary.
        let (scores, ids) = largest(log_probabilities, wanted)?;
        let sums = (&scores + self.open.scores.unsqueeze(1)?)?;
        let (sums, picked) = largest(&sums.reshape(-1)?, wanted)?;
        let rows = picked.floor_div(ids.dim(1)?)?;
        let pick = |table: Tensor| table.reshape(-1)?.index_select(&picked, 0);
        let (ids, scores) = (pick(ids)?, pick(scores)?);
        let nodes = history.push(&ids, &scores, &self.open.nodes.index_select(&rows, 0)?)?;

        let ends = generation.ends(&ids, &history.steps()?)?;
        let length = history.steps()?.cast(DType::F32)?;
        // A text may finish only if it would have had a beam.
        let means = ends.select(&sums / &length, VACANT)?.slice(0, ..self.width as isize)?;
        let contenders = Texts {
            nodes: concat(&[&self.finished.nodes, &nodes.slice(0, ..self.width as isize)?], 0)?,
            scores: concat(&[&self.finished.scores, &means], 0)?,
        };
        (self.finished, _) = contenders.best(self.width)?;
        history.best = self.finished.nodes.slice(0, ..1)?;

        let kept;
        (self.open, kept) = Texts { nodes, scores: ends.select(VACANT, sums)? }.best(self.width)?;
        Ok(Choice {
            tokens: ids.index_select(&kept, 0)?,
            parents: Some(rows.index_select(&kept, 0)?),
            goes_on: (self.open.scores.max(0)? / length)?.gt(self.finished.scores.min(0)?)?,
        })
    }
}

impl Texts {
    /// So many, the best first, and where they stood.
    fn best(&self, count: usize) -> Result<(Texts, Tensor)> {
        let (scores, places) = largest(&self.scores, count)?;
        Ok((Texts { nodes: self.nodes.index_select(&places, 0)?, scores }, places))
    }
}
