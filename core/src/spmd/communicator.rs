use std::sync::Arc;

use oarlock_kernels::{Array, DType, Device};

use crate::Result;
use crate::error::Site;

/// How a collective folds the ranks' elements into one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Combine {
    /// Of any dtype but `bool`. Integers wrap.
    Sum,
    /// Of any dtype. NaN wins.
    Max,
    /// Of any dtype. NaN wins.
    Min,
}

/// A collective that can be made together with others. Each is the [`Communicator`] method of its name.
#[allow(missing_docs)]
pub enum Collective {
    AllGather { piece: Array, counts: Vec<usize> },
    ReduceScatter { data: Array, counts: Vec<usize> },
    AllReduce { data: Array },
}

impl Collective {
    pub(super) fn make(self, group: &(impl Communicator + ?Sized), site: Site) -> Result<Array> {
        match self {
            Collective::AllGather { piece, counts } => group.all_gather(&piece, &counts, site),
            Collective::ReduceScatter { data, counts } => {
                group.reduce_scatter(&data, &counts, site)
            }
            Collective::AllReduce { data } => group.all_reduce(data, Combine::Sum, site),
        }
    }
}

/// A group of ranks, and the transfers between them.
///
/// Arrays are contiguous vectors on the communicator's device, and may be empty or longer than
/// 2^31 bytes. Counts are in elements, with one for each rank. Every rank of the group makes the
/// same calls in the same order, `exchange` aside; `site` is the user's line that caused the call.
/// Reductions give every rank the same bits, and by default the same bits on every run.
///
/// Methods that take an array by value reuse its buffer if nothing else shares it.
pub trait Communicator: Send + Sync {
    /// `shm`, `mpi` or `nccl`.
    fn backend(&self) -> &'static str;

    /// This rank's index in the group.
    fn rank(&self) -> usize;

    /// The number of ranks in the group.
    fn size(&self) -> usize;

    /// Whether a collective mostly waits, so that kernels gain if it has a thread of its own.
    fn gains_from_thread(&self) -> bool {
        false
    }

    /// Whether kernels can run while a collective does, on a thread or on a stream of its own. All
    /// ranks of a job give the same answer, since it decides the order of their collectives.
    fn overlaps(&self) -> bool {
        self.gains_from_thread()
    }

    /// Adds a digest of global shapes and placements to the signature of the group's next call.
    /// Ranks that pass equally many elements of different tensors then disagree.
    fn set_subject(&self, _digest: u32) {}

    /// For ranks on GPUs, the same group between their hosts, and the device of its arrays.
    fn hosts(&self) -> Option<(&dyn Communicator, &Device)> {
        None
    }

    /// Until `leave_graph`, this rank runs the compiled graph with this `id`, so all its groups will
    /// probably repeat the calls of that graph's last run. It is only a hint: a back end may check
    /// those calls together, but must allow any others. Ids may differ between ranks.
    fn enter_graph(&self, _id: usize) {}

    /// Ends the latest `enter_graph`.
    fn leave_graph(&self) {}

    /// Cuts the group into disjoint sub-groups. Every rank calls this, with the ranks of the
    /// sub-group that it joins, in the order that they take there.
    fn split(&self, members: &[usize], site: Site) -> Result<Arc<dyn Communicator>>;

    /// Returns once every rank has called it.
    fn barrier(&self, site: Site) -> Result<()>;

    /// Whether any rank passed `true`. Only the hosts meet, so it never waits for a device.
    fn any(&self, flag: bool, site: Site) -> Result<bool>;

    /// Gives every rank the root's `data`. The others pass an array of the same dtype and length.
    fn broadcast(&self, data: Array, root: usize, site: Site) -> Result<Array>;

    /// Gives every rank the elementwise fold of all ranks' `data`.
    fn all_reduce(&self, data: Array, combine: Combine, site: Site) -> Result<Array>;

    /// Sums all ranks' `data`, and gives rank `r` the `r`-th piece, of `counts[r]` elements.
    fn reduce_scatter(&self, data: &Array, counts: &[usize], site: Site) -> Result<Array>;

    /// Gives every rank all ranks' pieces, one after another. Rank `r`'s has `counts[r]` elements.
    fn all_gather(&self, piece: &Array, counts: &[usize], site: Site) -> Result<Array>;

    /// Makes several collectives of one dtype, as one where the back end can. All-reduces are sums.
    fn coalesced(&self, collectives: Vec<Collective>, site: Site) -> Result<Vec<Array>> {
        collectives.into_iter().map(|it| it.make(self, site)).collect()
    }

    /// Sends `pieces[r]` to rank `r`, and returns the `counts[r]` elements that each rank `r` sent.
    fn all_to_all(&self, pieces: &[Array], counts: &[usize], site: Site) -> Result<Vec<Array>>;

    /// Sends each array to its rank while it receives each count of elements from its rank, so
    /// that no order of calls can deadlock. Only the ranks involved call it. Messages between two
    /// ranks arrive in order, and none goes to the sender itself. The two ends' sites may differ.
    fn exchange(
        &self,
        dtype: DType,
        sends: &[(usize, Array)],
        receives: &[(usize, usize)],
        site: Site,
    ) -> Result<Vec<Array>>;
}
