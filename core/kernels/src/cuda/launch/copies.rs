//! Many copies or casts in one launch.

use super::map::{self, Operand, merge_dimensions};
use super::table::{self, Job};
use super::{THREADS, opaque, pack};
use crate::cuda::Gpu;
use crate::cuda::compiler::{Kernel, Unit, unit};
use crate::{Array, DType, Result};

static COPIES: Unit = unit!("table", "copies");

pub(crate) fn copies(gpu: &Gpu, pairs: &[[Array; 2]]) -> Result<()> {
    let dtypes = |pair: &[Array; 2]| pair.each_ref().map(Array::dtype);
    for alike in pairs.chunk_by(|a, b| dtypes(a) == dtypes(b)) {
        let mut jobs = Vec::new();
        for pair @ [source, out] in alike {
            match job(pair).filter(|_| alike.len() > 1) {
                Some(job) => jobs.push(job),
                None => map::copy(gpu, source, out)?,
            }
        }
        // SAFETY: each job has the sizes and strides of its two arrays.
        unsafe { table::launch(gpu, &kernel(dtypes(&alike[0])), &jobs) }?;
    }
    Ok(())
}

pub(super) fn kernel([from, to]: [DType; 2]) -> Kernel {
    let names = if from == to { [opaque(from); 2] } else { [from, to].map(DType::name) };
    let pack = pack(from).max(pack(to));
    Kernel::new(&COPIES, format!("copies<{}, {}, {pack}>", names[0], names[1]))
}

/// `Copy` in `copies.cu`, if both arrays are matrices with dense rows.
fn job([source, out]: &[Array; 2]) -> Option<Job<6>> {
    let mut operands = [source, out].map(Operand::from);
    let (width, rows) = match *merge_dimensions(&out.shape, &mut operands) {
        [width] => (width, 1),
        [width, rows] => (width, rows),
        _ => return None,
    };
    let is_dense = width == 1 || operands.iter().all(|it| it.strides[0] == 1);
    let [from_pitch, to_pitch] =
        operands.each_ref().map(|it| it.strides[it.strides.len() - 1] as usize);
    let packs = rows * width.div_ceil(pack(source.dtype).max(pack(out.dtype)));
    let copy = [source.address(), out.address(), rows, width, from_pitch, to_pitch];
    is_dense.then_some((packs.div_ceil(THREADS), copy))
}
