use crate::error::ensure;
use crate::ops::apply::composite;
use crate::{HostValue, Result, Tensor, Tree, concat, join_path};

/// Sequences of different lengths, laid end to end along the first dimension of one tensor.
///
/// That tensor may lie in any way, so a sequence may span ranks.
#[derive(Debug, Clone)]
pub struct Ragged {
    values: Tensor,
    lengths: Vec<usize>,
}

impl Ragged {
    /// The sequences of these lengths, which add up to the first dimension of `values`.
    #[track_caller]
    pub fn new(values: &Tensor, lengths: impl Into<Vec<usize>>) -> Result<Ragged> {
        composite("Ragged::new", &[values], || {
            let (lengths, rows) = (lengths.into(), values.dim(0)?.get()? as usize);
            let total = lengths.iter().fold(0usize, |total, &length| total.saturating_add(length));
            ensure!(total == rows, "the lengths {lengths:?} do not add up to {rows}");
            Ok(Ragged { values: values.clone(), lengths })
        })
    }

    /// The sequences of all the parts, in order.
    #[track_caller]
    pub fn concat(parts: &[&Ragged]) -> Result<Ragged> {
        let values = concat(&Vec::from_iter(parts.iter().map(|part| &part.values)), 0)?;
        Ok(Ragged { values, lengths: parts.iter().flat_map(|it| &it.lengths).copied().collect() })
    }

    /// All sequences, end to end.
    pub fn values(&self) -> &Tensor {
        &self.values
    }

    /// The length of each sequence.
    pub fn lengths(&self) -> &[usize] {
        &self.lengths
    }
}

/// One leaf, the values.
impl Tree for Ragged {
    fn difference(&self, other: &Self, prefix: &str) -> Option<String> {
        (self.lengths != other.lengths).then(|| prefix.to_owned())
    }

    fn visit_host_values(
        &mut self,
        prefix: &str,
        visitor: &mut dyn FnMut(&str, &mut dyn HostValue),
    ) {
        visitor(&join_path(prefix, "lengths"), &mut self.lengths);
    }

    fn visit<'a>(&'a self, prefix: &str, visitor: &mut dyn FnMut(&str, &'a Tensor)) {
        self.values.visit(prefix, visitor);
    }

    fn visit_mut<'a>(&'a mut self, prefix: &str, visitor: &mut dyn FnMut(&str, &'a mut Tensor)) {
        self.values.visit_mut(prefix, visitor);
    }
}
