//! The gradients that a reverse pass has added up so far.

use std::collections::BTreeMap;

use smallvec::SmallVec;

use super::tape::{Edge, Slot};
use crate::tensor::array;
use crate::{Mesh, Result, Tensor};

/// A tensor that several stages of a pipeline use has a sum on each, until its total is needed.
#[derive(Default)]
pub(super) struct Sums(BTreeMap<Slot, (Mesh, SmallVec<[Tensor; 1]>)>);

impl Sums {
    /// Sums in the dtype of the edge, which is wider than that of a parameter computed in 16 bits.
    pub fn add(&mut self, edge: &Edge, gradient: Tensor) -> Result<()> {
        let gradient = gradient.into_dtype(edge.spec().ty.dtype)?;
        let sum = match self.take_part(edge.slot(), gradient.mesh()) {
            Some(sum) => array::add(sum, gradient)?,
            None => gradient,
        };
        self.0
            .entry(edge.slot())
            .or_insert_with(|| (edge.spec().layout.mesh.clone(), SmallVec::new()))
            .1
            .push(sum);
        Ok(())
    }

    /// All that it holds, by slot and then by stage.
    pub fn tensors(&mut self) -> impl Iterator<Item = &mut Tensor> {
        self.0.values_mut().flat_map(|(_, parts)| {
            let mut parts = Vec::from_iter(parts);
            parts.sort_by_key(|part| part.mesh().stage_index());
            parts
        })
    }

    /// Forgets all but the sums of some slots.
    pub fn retain(&mut self, keeps: impl Fn(&Slot) -> bool) {
        self.0.retain(|slot, _| keeps(slot));
    }

    /// Gives back a total that was taken.
    pub fn put(&mut self, slot: Slot, total: Tensor) {
        self.0.insert(slot, (total.mesh().clone(), [total].into()));
    }

    /// Takes the sum that lies on one mesh.
    pub fn take_part(&mut self, slot: Slot, mesh: &Mesh) -> Option<Tensor> {
        let (_, parts) = self.0.get_mut(&slot)?;
        let index = parts.iter().position(|part| part.mesh() == mesh)?;
        Some(parts.remove(index))
    }

    /// Takes the total, on the mesh of the tensor whose gradient it is.
    pub fn take(&mut self, slot: Slot) -> Result<Option<Tensor>> {
        let Some((mesh, parts)) = self.0.remove(&slot) else { return Ok(None) };
        let sent =
            |part: Tensor| if part.spec.ty.is_array() { Ok(part) } else { part.sent_to(&mesh) };
        let mut parts = parts.into_iter().map(sent);
        let Some(first) = parts.next() else { return Ok(None) };
        parts.try_fold(first?, |total, part| array::add(total, part?)).map(Some)
    }
}
