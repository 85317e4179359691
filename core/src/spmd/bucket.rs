//! Sums or gathers several tensors in one collective, which kernels need not wait for.

use std::sync::Arc;

use oarlock_kernels::Array;

use super::Collective;
use super::collectives::Arriving;
use super::reshard::{Blocks, Step, plan};
use crate::Placement::Shard;
use crate::spmd::layout::Spec;
use crate::tensor::shape::Type;
use crate::{DType, Mesh, Result, Tensor};

/// Smaller terms are copied into one vector. A larger one is summed where it lies.
pub(crate) const SMALL_BYTES: usize = 256 << 10;

/// A change of placements that is one collective along one axis. Equal ones can be joined.
#[derive(Clone, PartialEq)]
pub(crate) struct Pattern {
    pub mesh: Mesh,
    pub dtype: DType,
    axis: usize,
    pub kind: Kind,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    AllReduce,
    ReduceScatter,
    AllGather,
}

/// Tensors that are on their way to other placements.
pub(crate) struct InFlight {
    /// `None` on a rank outside their mesh.
    arriving: Option<Arriving>,
    /// For each vector that arrives, the results that it holds, and the blocks of a gathered one.
    contents: Vec<(Vec<usize>, Option<Blocks>)>,
    results: Vec<Arc<Spec>>,
    /// On the meta device, what a real one would hold until the transfer ends.
    _sources: Vec<Array>,
}

impl Pattern {
    pub fn of(from: &Spec, to: &Spec) -> Option<Pattern> {
        let mesh = from.layout.mesh.clone();
        let (axis, kind) = match *plan(mesh.sizes(), &from.layout.placements, &to.layout.placements)
        {
            [(Step::AllReduce { axis }, ..)] => (axis, Kind::AllReduce),
            [(Step::ReduceScatter { axis, .. }, ..)] => (axis, Kind::ReduceScatter),
            [(Step::AllGather { axis, .. }, ..)] => (axis, Kind::AllGather),
            _ => return None,
        };
        from.ty.shape.is_known().then_some(Pattern { mesh, dtype: from.ty.dtype, axis, kind })
    }

    pub fn with_dtype(&self, dtype: DType) -> Pattern {
        Pattern { dtype, ..self.clone() }
    }
}

impl InFlight {
    /// All tensors have one [`Pattern`] to their results, but that gathered ones may differ in dtype.
    /// If it `overlaps`, other work follows.
    pub fn start(
        tensors: Vec<Tensor>,
        results: Vec<Arc<Spec>>,
        overlaps: bool,
    ) -> Result<InFlight> {
        let specs = Vec::from_iter(tensors.iter().map(|it| it.spec.clone()));
        let Pattern { mesh, dtype, axis, kind } =
            Pattern::of(&specs[0], &results[0]).expect("the tensors have a pattern");
        let mut this =
            InFlight { arriving: None, contents: Vec::new(), results, _sources: Vec::new() };
        if !mesh.has_this_rank() {
            return Ok(this);
        }
        let (world, results) = (mesh.world(), &this.results);
        let _subject =
            world.concern(|it| it.and_tensors(specs.iter().chain(results).map(|it| &**it)));
        let is_small =
            |&it: &usize| kind != Kind::AllGather && specs[it].largest_piece_bytes() <= SMALL_BYTES;
        let (small, large): (Vec<_>, Vec<_>) = (0..specs.len()).partition(is_small);
        let vectors =
            large.into_iter().map(|it| vec![it]).chain((!small.is_empty()).then_some(small));
        let (mut tensors, mut all) = (Vec::from_iter(tensors.into_iter().map(Some)), Vec::new());
        for members in vectors {
            let pieces =
                members.iter().filter_map(|&it| tensors[it].take()).map(Tensor::into_piece);
            let (pieces, mut gathered) = (pieces.collect::<Result<Vec<_>>>()?, None);
            all.push(match (kind, specs[members[0]].layout.placements[axis]) {
                (Kind::AllGather, Shard(dim)) => {
                    let blocks =
                        Blocks::new(&results[members[0]].local_shape(), dim, mesh.sizes()[axis]);
                    Collective::AllGather {
                        piece: Array::pack(&{ pieces })?,
                        counts: gathered.insert(blocks).counts(),
                    }
                }
                (Kind::ReduceScatter, _) => {
                    let own = Vec::from_iter(members.iter().map(|&it| results[it].clone()));
                    let (parts, counts) = by_rank(&mesh, axis, &{ pieces }, &own)?;
                    let data = Array::pack(&{ parts })?;
                    this._sources.extend(world.device().is_meta().then(|| data.clone()));
                    Collective::ReduceScatter { data, counts }
                }
                _ => Collective::AllReduce { data: Array::pack(&{ pieces })? },
            });
            this.contents.push((members, gathered));
        }
        this.arriving = Some(mesh.start(axis, all, overlaps)?);
        let ty = match &*specs {
            [only] => only.ty.clone(),
            _ => Type::new(dtype, [specs.iter().map(|it| it.ty.shape.numel()).sum()]),
        };
        world.list_transfers(&ty, &specs[0].layout.placements, &results[0].layout.placements);
        Ok(this)
    }

    pub fn wait(self) -> Result<Vec<Tensor>> {
        let mut tensors = Vec::from_iter(self.results.into_iter().map(Tensor::absent));
        let Some(arriving) = self.arriving else { return Ok(tensors) };
        for (flat, (members, gathered)) in arriving.wait()?.into_iter().zip(self.contents) {
            let mut end = 0;
            for member in members {
                let (spec, start) = (tensors[member].spec.clone(), end);
                end += spec.local_shape().iter().product::<usize>();
                let piece = match &gathered {
                    Some(blocks) => blocks.join_flat(&flat)?,
                    None => flat.narrow(0, start..end)?.reshape(&spec.local_shape())?,
                };
                tensors[member] = Tensor::new(spec, piece);
            }
        }
        Ok(tensors)
    }
}

/// Parts that hold each rank's blocks of all pieces in turn, and how many elements each rank gets.
fn by_rank(
    mesh: &Mesh,
    axis: usize,
    pieces: &[Array],
    results: &[Arc<Spec>],
) -> Result<(Vec<Array>, Vec<usize>)> {
    let ranks = mesh.sizes()[axis];
    let blocks = |(piece, result): (&Array, &Arc<Spec>)| match result.layout.placements[axis] {
        Shard(dim) => Blocks::new(piece.shape(), dim, ranks),
        _ => unreachable!("a reduce-scatter shards"),
    };
    let blocks = Vec::from_iter(pieces.iter().zip(results).map(blocks));
    if let ([piece], [blocks]) = (pieces, &*blocks) {
        return Ok((vec![blocks.cut_flat(piece)?], blocks.counts()));
    }
    let cut = blocks.iter().zip(pieces).map(|(blocks, piece)| blocks.cut(piece));
    let cut = cut.collect::<Result<Vec<_>>>()?;
    let of_rank = |rank: usize| cut.iter().map(move |blocks| blocks[rank].clone());
    let counts = (0..ranks).map(|rank| of_rank(rank).map(|block| block.len()).sum()).collect();
    Ok(((0..ranks).flat_map(of_rank).collect(), counts))
}
