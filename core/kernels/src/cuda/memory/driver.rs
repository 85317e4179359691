use crate::Result;

/// What the pool needs of a GPU. Transfers are numbered from 1, and end in that order.
pub(in crate::cuda) trait Driver {
    /// Returns `None` if the GPU has no room.
    fn allocate(&self, bytes: usize) -> Result<Option<usize>>;

    /// Waits for the kernels first.
    ///
    /// # Safety
    ///
    /// `address` is from `allocate`. Only queued kernels, and transfers before them, still use it.
    unsafe fn free(&self, address: usize) -> Result<()>;

    /// The last transfer that all kernels queued from now on come after.
    fn last_awaited(&self) -> u64;

    /// Holds later kernels back until this transfer has ended.
    fn await_transfer(&self, number: u64);
}
