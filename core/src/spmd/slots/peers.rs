//! The ranks among which the experts are divided.

use std::ops::Range;

use oarlock_kernels::{Array, Dims};

use crate::spmd::layout::{Spec, piece, spans};
use crate::spmd::mesh::all_coordinates;
use crate::tensor::shape::Routed;
use crate::{Mesh, Result};

/// The ranks that differ from this one only along the axes that shard the experts, in rank order.
pub(super) struct Peers {
    axes: Dims,
    /// Those of each peer.
    pub experts: Vec<Range<usize>>,
    /// Which of them this rank is.
    pub own: usize,
}

impl Peers {
    pub fn of(spec: &Spec, routed: Routed) -> Peers {
        let mesh = &spec.layout.mesh;
        let axes = spec.layout.axes_sharding(routed.dim).filter(|&axis| mesh.sizes()[axis] > 1);
        let (axes, all) = (Dims::from_iter(axes), 0..routed.experts);
        let (mut experts, mut own) = (vec![all], 0);
        for &axis in &axes {
            let count = mesh.sizes()[axis];
            let cut = |range: Range<usize>| (0..count).map(move |it| piece(&range, count, it));
            experts = experts.into_iter().flat_map(cut).collect();
            own = own * count + mesh.coordinates()[axis];
        }
        Peers { axes, experts, own }
    }

    pub fn count(&self) -> usize {
        self.experts.len()
    }

    pub fn own_experts(&self) -> Range<usize> {
        self.experts[self.own].clone()
    }

    /// The peer that has an expert, and the expert's number there.
    pub fn owner_of(&self, expert: usize) -> (usize, usize) {
        let peer = self.experts.partition_point(|range| range.end <= expert);
        (peer, expert - self.experts[peer].start)
    }

    /// Where each lies in the mesh.
    pub fn coordinates(&self, mesh: &Mesh) -> Vec<Dims> {
        let sizes = Dims::from_iter(self.axes.iter().map(|&axis| mesh.sizes()[axis]));
        let place = |indices: Dims| {
            let mut coordinates = Dims::from(mesh.coordinates());
            self.axes.iter().zip(indices).for_each(|(&axis, index)| coordinates[axis] = index);
            coordinates
        };
        all_coordinates(&sizes).map(place).collect()
    }

    /// Sends each peer its piece, and returns a vector from each. There are several peers.
    pub fn all_to_all(
        &self,
        mesh: &Mesh,
        pieces: &[Array],
        counts: &[usize],
    ) -> Result<Vec<Array>> {
        if let [axis] = *self.axes {
            return mesh.all_to_all(axis, pieces, counts);
        }
        let (mut sends, mut receives) = (Vec::new(), Vec::new());
        for (peer, coordinates) in self.coordinates(mesh).iter().enumerate() {
            if peer != self.own {
                let axes = mesh.sizes().iter().zip(coordinates);
                let rank = axes.fold(0, |rank, (size, index)| rank * size + index);
                sends.push((rank, pieces[peer].flatten()?));
                receives.push((rank, counts[peer]));
            }
        }
        let mut arrived = mesh.exchange(pieces[0].dtype(), &sends, &receives, || true)?;
        arrived.insert(self.own, pieces[self.own].flatten()?);
        Ok(arrived)
    }

    /// Sends each peer its list, and returns the one from each. The lengths go first.
    pub fn swap_lists<'a>(
        &self,
        mesh: &Mesh,
        lists: impl Iterator<Item = &'a [i32]>,
    ) -> Result<Vec<Vec<i32>>> {
        let lists = Vec::from_iter(lists);
        if let [own] = *lists {
            return Ok(vec![own.to_vec()]);
        }
        let (device, ones) = (mesh.world().device(), vec![1; self.count()]);
        let lengths = Vec::from_iter(lists.iter().map(|list| list.len()));
        let own = Vec::from_iter(lengths.iter().map(|&length| length as i64));
        let own = Array::from_slice(device, &own, &[own.len(), 1])?;
        let theirs = self.swap_rows(mesh, own, &ones, &ones)?.to_vec::<i64>()?;
        let theirs = Vec::from_iter(theirs.into_iter().map(|length| length as usize));

        let own = lists.concat();
        let own = Array::from_slice(device, &own, &[own.len(), 1])?;
        let mut all = self.swap_rows(mesh, own, &lengths, &theirs)?.to_vec::<i32>()?.into_iter();
        Ok(theirs.iter().map(|&length| all.by_ref().take(length).collect()).collect())
    }

    /// Sends each peer the next so many rows of a matrix, and returns those that arrive as one.
    pub fn swap_rows(
        &self,
        mesh: &Mesh,
        rows: Array,
        sent: &[usize],
        received: &[usize],
    ) -> Result<Array> {
        let (dtype, width) = (rows.dtype(), rows.shape()[1]);
        let pieces = spans(sent).map(|span| rows.narrow(0, span)).collect::<Result<Vec<_>, _>>()?;
        let counts = Vec::from_iter(received.iter().map(|count| count * width));
        let arrived = self.all_to_all(mesh, &pieces, &counts)?;
        let blank = Array::scratch(mesh.world().device(), dtype, &[counts.iter().sum()])?;
        let write = |all: Array, (piece, span)| all.write(&[span], &piece);
        let all = arrived.into_iter().zip(spans(&counts)).try_fold(blank, write)?;
        Ok(all.reshape(&[received.iter().sum(), width])?)
    }
}
