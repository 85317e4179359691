//! Every token that a search has considered, as a tree.

use super::options::Continuation;
use crate::{DType, Error, ErrorKind, Mesh, Result, Tensor, TensorArray, Tree};

/// The parent of the first new tokens.
pub(super) const PROMPT: i64 = -1;

/// The arrays have one vector of nodes for each step. Nodes are numbered through all of them.
#[derive(Clone, Tree)]
pub(super) struct History {
    ids: TensorArray,
    scores: TensorArray,
    parents: TensorArray,
    nodes: Tensor,
    /// `[1]`: the node in which the best text ends.
    pub best: Tensor,
}

impl History {
    pub fn new(mesh: &Mesh) -> Result<History> {
        Ok(History {
            ids: TensorArray::new(mesh, DType::I64),
            scores: TensorArray::new(mesh, DType::F32),
            parents: TensorArray::new(mesh, DType::I64),
            nodes: mesh.replicated().scalar(0i64)?,
            best: mesh.replicated().full([1], PROMPT)?,
        })
    }

    /// Adds one step's tokens, with their log-probabilities and parent nodes. Gives their nodes.
    pub fn push(&mut self, ids: &Tensor, scores: &Tensor, parents: &Tensor) -> Result<Tensor> {
        self.ids.push(ids)?;
        self.scores.push(scores)?;
        self.parents.push(parents)?;
        let nodes = ids.mesh().replicated().arange(ids.dim(0)?)? + &self.nodes;
        self.nodes = (&self.nodes + ids.dim(0)?)?;
        nodes
    }

    pub fn steps(&self) -> Result<Tensor> {
        self.ids.length()
    }

    /// The best text.
    pub fn read(&self) -> Result<Continuation> {
        let ids = self.ids.concat(0)?.to_vec::<i64>()?;
        let scores = self.scores.concat(0)?.to_vec::<f32>()?;
        let parents = self.parents.concat(0)?.to_vec::<i64>()?;
        if scores.iter().any(|score| score.is_nan()) {
            let message = "the model's logits are not finite; its weights may be damaged";
            return Err(Error::new(ErrorKind::Value, message));
        }
        let index = |node: i64| usize::try_from(node).ok();
        let path = std::iter::successors(index(self.best.item()?), |&node| index(parents[node]));
        let path = Vec::from_iter(path).into_iter().rev();
        let (tokens, log_probabilities) = path.map(|node| (ids[node] as u32, scores[node])).unzip();
        Ok(Continuation { tokens, log_probabilities })
    }
}
