//! Sums several partial tensors in one collective.

use std::sync::Arc;

use oarlock_kernels::Array;

use super::collectives::Arriving;
use super::reshard::{Blocks, Step, plan};
use crate::Placement::Shard;
use crate::spmd::layout::Spec;
use crate::tensor::shape::Type;
use crate::{DType, Mesh, Result, Tensor};

/// A change of placements that is one all-reduce or one reduce-scatter. Equal ones can be joined.
#[derive(Clone, PartialEq)]
pub(crate) struct Summation {
    mesh: Mesh,
    dtype: DType,
    axis: usize,
    scatters: bool,
}

/// Sums that are on their way.
pub(crate) struct Sums {
    /// `None` on a rank outside their mesh.
    flat: Option<Arriving>,
    results: Vec<Arc<Spec>>,
}

impl Summation {
    pub fn of(from: &Spec, to: &Spec) -> Option<Summation> {
        let mesh = from.layout.mesh.clone();
        let (axis, scatters) =
            match *plan(mesh.sizes(), &from.layout.placements, &to.layout.placements) {
                [(Step::AllReduce { axis }, ..)] => (axis, false),
                [(Step::ReduceScatter { axis, .. }, ..)] => (axis, true),
                _ => return None,
            };
        from.ty.shape.is_known().then_some(Summation { mesh, dtype: from.ty.dtype, axis, scatters })
    }
}

impl Sums {
    /// All terms have one [`Summation`] to their results. If it `overlaps`, other work follows.
    pub fn start(terms: Vec<Tensor>, results: Vec<Arc<Spec>>, overlaps: bool) -> Result<Sums> {
        let first = terms[0].spec.clone();
        let Summation { mesh, dtype, axis, scatters } =
            Summation::of(&first, &results[0]).expect("the terms are to be summed");
        if !mesh.has_this_rank() {
            return Ok(Sums { flat: None, results });
        }
        let ty = match &*terms {
            [only] => only.spec.ty.clone(),
            _ => Type::new(dtype, [terms.iter().map(|term| term.shape().numel()).sum()]),
        };
        let specs = terms.iter().map(|term| &term.spec).chain(&results).map(|spec| &**spec);
        let _subject = mesh.world().concern(|it| it.and_tensors(specs));
        let pieces = terms.into_iter().map(Tensor::into_piece).collect::<Result<Vec<_>>>()?;
        let (parts, counts) = match scatters {
            true => by_rank(&mesh, axis, &pieces, &results)
                .map(|(parts, counts)| (parts, Some(counts)))?,
            false => (pieces, None),
        };
        let flat = mesh.start_sum(axis, packed(parts)?, counts, overlaps)?;
        mesh.world().list_transfers(&ty, &first.layout.placements, &results[0].layout.placements);
        Ok(Sums { flat: Some(flat), results })
    }

    pub fn wait(self) -> Result<Vec<Tensor>> {
        let Some(flat) = self.flat else {
            return Ok(self.results.into_iter().map(Tensor::absent).collect());
        };
        let (flat, mut end) = (flat.wait()?, 0);
        let next = |spec: Arc<Spec>| {
            let shape = spec.local_shape();
            let start = end;
            end += shape.iter().product::<usize>();
            Ok(Tensor::new(spec, flat.narrow(0, start..end)?.reshape(&shape)?))
        };
        self.results.into_iter().map(next).collect()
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

/// The elements of all parts as one vector.
fn packed(parts: Vec<Array>) -> Result<Array> {
    if let [only] = &*parts {
        return Ok(only.flatten()?);
    }
    let total = parts.iter().map(Array::len).sum();
    let (mut flat, mut end) = (Array::scratch(parts[0].device(), parts[0].dtype(), &[total])?, 0);
    for part in parts {
        let span = end..end + part.len();
        end = span.end;
        flat = flat.write(&[span], &part.flatten()?)?;
    }
    Ok(flat)
}
