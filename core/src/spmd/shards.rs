//! The way out of the global view: this rank's pieces, and collectives called by name.

use std::ops::{Index, Range};
use std::sync::Arc;

use oarlock_kernels::Array;

use crate::error::ensure;
use crate::graph::trace::RowRange;
use crate::ops::apply::attribute;
use crate::spmd::faults::Hazard;
use crate::spmd::layout::{Spec, spans};
use crate::spmd::{Collective, Combine, Communicator};
use crate::tensor::shape::Type;
use crate::{DType, Error, Layout, Mesh, Placement, Result, Shape, Tensor};

/// What a local function works from. `shards[i]` is this rank's piece of operand `i`.
///
/// A piece is a tensor on a mesh of this rank alone, with no axes. Every op works on it, and none
/// communicates, so ranks may treat their pieces differently. They must all make the same calls of
/// the collectives below, which run among the ranks along one named axis of the operands' mesh.
pub struct Shards<'a> {
    mesh: &'a Mesh,
    operands: &'a [Arc<Spec>],
    /// In a micro-batch, the rows that each operand has.
    rows: &'a [Option<RowRange>],
    local: Layout,
    pieces: Vec<Tensor>,
}

impl Layout {
    /// The tensor of which each rank computes its own piece, or its own term if it is partial,
    /// from its pieces of `operands` as they lie.
    ///
    /// The ranks work out the global shape together, as in [`from_local`](Layout::from_local).
    /// No gradient flows through it; a [`CustomOp`](crate::CustomOp) can have one.
    #[doc(alias("shard_map", "to_local"))]
    #[track_caller]
    pub fn map_local(
        &self,
        operands: &[&Tensor],
        function: impl FnOnce(&Shards) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let specs = Vec::from_iter(operands.iter().map(|operand| operand.spec.clone()));
        attribute(self.mesh.world(), "map_local", specs.iter().map(|spec| &**spec), || {
            ensure!(!self.mesh.world().is_capturing(), "it cannot be captured; use a `CustomOp`");
            for (index, operand) in operands.iter().enumerate() {
                ensure!(*operand.mesh() == self.mesh, "operand {index} is on another mesh");
                ensure!(
                    operand.origin.is_none(),
                    "operand {index} wants a gradient: detach it, or use a `CustomOp`"
                );
            }
            let pieces =
                operands.iter().map(|&it| it.clone().into_piece()).collect::<Result<_>>()?;
            let _subject =
                self.mesh.world().concern(|it| it.and_tensors(specs.iter().map(|it| &**it)));
            let piece = Shards::run(&self.mesh, &specs, &[], pieces, function)?;
            let ty = self.joined_type(&Type::new(piece.dtype(), piece.shape()), piece.len())?;
            let before = operands.first().map_or(self.placements(), |first| first.placements());
            let moved = specs.first().map_or(&ty, |first| &first.ty);
            self.mesh.world().list_transfers(moved, before, &self.placements);
            Ok(Tensor::new(Arc::new(Spec { ty, layout: self.clone() }), piece))
        })
    }
}

impl Shards<'_> {
    /// The layout of the pieces, from which more can be made.
    pub fn layout(&self) -> &Layout {
        &self.local
    }

    /// The global indices of this rank's piece of an operand, along each dimension. In a
    /// micro-batch, they are still those of the whole batch.
    pub fn region(&self, operand: usize) -> Vec<Range<usize>> {
        let mut region = self.operands[operand].region().into_vec();
        if let Some(Some(rows)) = self.rows.get(operand) {
            let range = &mut region[rows.along.dim];
            let start = rows.start().expect("an op that runs knows its rows");
            *range = range.start + start..range.end + start;
        }
        region
    }

    /// How an operand lies on the mesh.
    pub fn placements(&self, operand: usize) -> &[Placement] {
        &self.operands[operand].layout.placements
    }

    /// The elementwise fold of the ranks' pieces, which have one dtype and shape.
    pub fn all_reduce(&self, axis: &str, piece: &Tensor, combine: Combine) -> Result<Tensor> {
        let (axis, own) = (self.axis(axis)?, &piece.spec.ty);
        if let Some(line) = self.mesh.line(axis) {
            let types = self.share_types(line, &[piece])?;
            ensure!(types.iter().all(|it| it.shape == own.shape), "the ranks' shapes differ");
        }
        ensure!((own.dtype, combine) != (DType::Bool, Combine::Sum), "a sum of bool is undefined");
        Ok(self.wrap(self.mesh.all_reduce(axis, self.unwrap(piece)?, combine)?))
    }

    /// Each rank's piece, in rank order. They have one dtype, and any shapes.
    pub fn all_gather(&self, axis: &str, piece: &Tensor) -> Result<Vec<Tensor>> {
        let axis = self.axis(axis)?;
        let Some(line) = self.mesh.line(axis) else { return Ok(vec![piece.clone()]) };
        let types = self.share_types(line, &[piece])?;
        let counts = Vec::from_iter(types.iter().map(|ty| ty.shape.numel()));
        let gather =
            Collective::AllGather { piece: self.unwrap(piece)?.flatten()?, counts: counts.clone() };
        let all = self.mesh.collective(axis, gather)?;
        let part = |(ty, span): (&Type, _)| Ok(self.wrap(all.narrow(0, span)?.reshape(&ty.shape)?));
        types.iter().zip(spans(&counts)).map(part).collect()
    }

    /// Sends `pieces[r]` to rank `r` along the axis, and returns what each rank sent to this one.
    /// They have one dtype, and any shapes: an empty piece sends nothing.
    pub fn all_to_all(&self, axis: &str, pieces: &[&Tensor]) -> Result<Vec<Tensor>> {
        let axis = self.axis(axis)?;
        let (ranks, line) = (self.mesh.sizes()[axis], self.mesh.line(axis));
        let types = line.map(|line| self.share_types(line, pieces)).transpose()?;
        ensure!(pieces.len() == ranks, "there must be one piece for each of {ranks} ranks");
        let Some((line, types)) = line.zip(types) else { return Ok(vec![pieces[0].clone()]) };
        let due = Vec::from_iter(types.iter().skip(line.rank()).step_by(ranks));
        let counts = Vec::from_iter(due.iter().map(|ty| ty.shape.numel()));
        let sent = pieces.iter().map(|piece| self.unwrap(piece)).collect::<Result<Vec<_>>>()?;
        let received = self.mesh.all_to_all(axis, &sent, &counts)?;
        received.iter().zip(due).map(|(flat, ty)| Ok(self.wrap(flat.reshape(&ty.shape)?))).collect()
    }

    /// Calls a local function on this rank's pieces of `operands`, and returns the piece it gives.
    pub(crate) fn run(
        mesh: &Mesh,
        operands: &[Arc<Spec>],
        rows: &[Option<RowRange>],
        pieces: Vec<Array>,
        function: impl FnOnce(&Shards) -> Result<Tensor>,
    ) -> Result<Array> {
        // Ranks may run different ops from here on, so all their faults share this one tag.
        mesh.world().fault_tag(Hazard::Local);
        let local = Mesh::alone(mesh.world()).replicated();
        let mut shards = Shards { mesh, operands, rows, local, pieces: Vec::new() };
        shards.pieces = pieces.into_iter().map(|piece| shards.wrap(piece)).collect();
        shards.unwrap(&mesh.world().allow_transfers(|| function(&shards))?)
    }

    fn wrap(&self, piece: Array) -> Tensor {
        let ty = Type::new(piece.dtype(), piece.shape());
        Tensor::new(Arc::new(Spec { ty, layout: self.local.clone() }), piece)
    }

    fn unwrap(&self, piece: &Tensor) -> Result<Array> {
        ensure!(*piece.layout() == self.local, "expected a local piece, not {piece:?}");
        piece.piece()
    }

    fn axis(&self, name: &str) -> Result<usize> {
        let axis = self.mesh.names().iter().position(|known| known == name);
        axis.ok_or_else(|| Error::invalid(format!("the mesh {} has no axis `{name}`", self.mesh)))
    }

    /// The types of all ranks' pieces, in rank order. It fails on all ranks unless they have as
    /// many pieces, of one dtype.
    fn share_types(&self, line: &dyn Communicator, pieces: &[&Tensor]) -> Result<Vec<Type>> {
        let world = self.mesh.world();
        let words = |piece: &&Tensor| {
            let head = [piece.dtype() as usize, piece.ndim()];
            Vec::from_iter(head.iter().chain(piece.shape().iter()).map(|&word| word as i64))
        };
        let own = Vec::from_iter(pieces.iter().flat_map(words));
        let heads = [pieces.len() as i64, own.len() as i64];
        let heads = world.share_among(line, &heads, &vec![2; line.size()])?;
        let as_many = heads.chunks(2).all(|head| head[0] == heads[0]);
        ensure!(as_many, "the ranks gave different numbers of pieces");
        let counts = Vec::from_iter(heads.chunks(2).map(|head| head[1] as usize));
        let all = world.share_among(line, &own, &counts)?;

        let (mut types, mut rest) = (Vec::new(), &all[..]);
        while let [dtype, ndim, tail @ ..] = rest {
            ensure!(*dtype == all[0], "the pieces' dtypes differ");
            let (sizes, tail) = tail.split_at(*ndim as usize);
            let shape: Shape = sizes.iter().map(|&size| size as usize).collect();
            types.push(Type::new(pieces[0].dtype(), shape));
            rest = tail;
        }
        Ok(types)
    }
}

impl Index<usize> for Shards<'_> {
    type Output = Tensor;

    fn index(&self, operand: usize) -> &Tensor {
        &self.pieces[operand]
    }
}
