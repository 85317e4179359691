//! The parts of a batch, and the loop over them.

use std::ops::Range;

use crate::graph::{Action, Frame, Timetable};
use crate::tensor::symbolic::{SymInt, integer};
use crate::{Mesh, Result, Tensor};

/// A batch of so many rows, in so many micro-batches. The first may have one row more than the rest.
#[derive(Debug, Clone, Copy)]
pub struct Partition {
    /// Those of the batch.
    pub rows: usize,
    /// At least one, and at most one for each row.
    pub micro_batches: usize,
}

/// The rows of one micro-batch. A compiled step learns the first only when it runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Rows {
    pub(crate) first: SymInt,
    pub(crate) count: usize,
    /// What does not depend on the rows counts in the first micro-batch alone.
    pub(crate) is_first: bool,
}

/// What one micro-batch hands on to the next.
pub(crate) trait Carry {
    /// The same places, in the same order, after each micro-batch but the last.
    fn tensors(&mut self) -> Vec<&mut Tensor>;
}

impl Partition {
    /// The rows of the micro-batch with this number.
    pub fn part(self, index: usize) -> Rows {
        let (each, longer) = (self.rows / self.micro_batches, self.rows % self.micro_batches);
        Rows {
            first: SymInt::size(index * each + index.min(longer)),
            count: each + usize::from(index < longer),
            is_first: index == 0,
        }
    }

    /// Calls `body` with the number and the rows of each micro-batch. A graph has one body for all
    /// that are alike, which is given the number of the first of them.
    pub(crate) fn for_each<C: Carry>(
        self,
        mesh: &Mesh,
        timetable: Timetable,
        carry: &mut C,
        mut body: impl FnMut(&mut C, usize, Rows) -> Result<()>,
    ) -> Result<()> {
        let world = mesh.world();
        if self.micro_batches == 1 || !world.is_capturing() || world.is_tracing() {
            return (0..self.micro_batches).try_for_each(|it| body(carry, it, self.part(it)));
        }
        let (runs, mut bodies) = (self.runs(), Vec::new());
        for run in &runs {
            let mut frame = Frame::new(world);
            world.within(&mut frame, || {
                let (number, mut specs) =
                    (SymInt::held_by(&world.parameter(integer(mesh))?)?, Vec::new());
                for tensor in carry.tensors() {
                    specs.push(tensor.spec.clone());
                    *tensor = world.parameter(tensor.spec.outline())?;
                }
                let mut rows = self.part(run.start);
                // Even a body that runs once takes its rows from its number. Otherwise all its work
                // would look the same for every micro-batch, and be hoisted.
                let arguments =
                    [number, SymInt::size(run.start), SymInt::size(rows.count), rows.first];
                rows.first = SymInt::compute(mesh, "first_row", &arguments, |it| {
                    Ok((it[0] - it[1]) * it[2] + it[3])
                })?;
                body(carry, run.start, rows)?;
                if run.len() > 1 {
                    for (tensor, spec) in carry.tensors().into_iter().zip(specs) {
                        *tensor =
                            world.allow_transfers(|| tensor.clone().laid_out(&spec.layout))?;
                    }
                }
                world.give(&Vec::from_iter(carry.tensors().into_iter().map(|it| it.clone())))
            })?;
            bodies.push(frame.block);
        }
        let specs = carry.tensors().iter().map(|it| it.spec.outline()).collect();
        let results = world.record(Action::MicroBatches { bodies, runs, timetable }, &[], specs)?;
        carry.tensors().into_iter().zip(results).for_each(|(tensor, result)| *tensor = result);
        Ok(())
    }

    /// The first micro-batch starts the totals, and the last completes them. Between them come the
    /// longer ones, and then the others.
    fn runs(self) -> Vec<Range<usize>> {
        let (last, longer) = (self.micro_batches - 1, self.rows % self.micro_batches);
        let ends = [0, 1, longer.max(1), last, last + 1];
        ends.windows(2).map(|it| it[0]..it[1]).filter(|run| !run.is_empty()).collect()
    }
}

impl Rows {
    /// These rows of a tensor whose dimension `dim` has `each` indices for every row.
    #[track_caller]
    pub fn of(self, whole: &Tensor, dim: usize, each: usize) -> Result<Tensor> {
        let (mesh, size) = (whole.mesh().whole(), self.count * each);
        let Some(first) = self.first.known() else {
            let start = SymInt::product(mesh, &[self.first, SymInt::size(each)])?;
            return whole.index_select(
                &(mesh.replicated().arange(size)? + start.tensor(mesh))?,
                dim as isize,
            );
        };
        let start = first as isize * each as isize;
        whole.slice(dim as isize, start..start + size as isize)
    }
}
