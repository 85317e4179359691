//! One launch for many small jobs, which travel in its parameters.

use crate::Result;
use crate::cuda::Gpu;
use crate::cuda::compiler::Kernel;
use crate::cuda::gpu::parameters;
use crate::cuda::nvidia::driver::Grid;

/// `Table::BYTES` in `table.cu`. Every driver takes 4 KiB of parameters.
const WORDS: usize = 4000 / size_of::<usize>();

/// A job's number of blocks, which is not zero, and its struct.
pub(super) type Job<const N: usize> = (usize, [usize; N]);

/// Runs all the jobs, in as few launches as have room for them.
///
/// # Safety
///
/// The kernel takes a `Table` of these structs, and with each it stays within live buffers.
pub(super) unsafe fn launch<const N: usize>(
    gpu: &Gpu,
    kernel: &Kernel,
    jobs: &[Job<N>],
) -> Result<()> {
    for jobs in jobs.chunks((WORDS - 1) / (1 + N)) {
        let (mut table, mut blocks) = ([0; WORDS], 0);
        table[0] = jobs.len();
        for (row, (own, job)) in table[1..].chunks_exact_mut(1 + N).zip(jobs) {
            blocks += own;
            row[0] = blocks;
            row[1..].copy_from_slice(job);
        }
        // SAFETY: as the caller promises.
        unsafe { gpu.launch(kernel, Grid { blocks, ..Grid::of_threads(1) }, parameters![table]) }?;
    }
    Ok(())
}
