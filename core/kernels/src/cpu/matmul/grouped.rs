//! Several products of different sizes, which the threads share as one job.

use super::{SPEEDUP, STRIP, matmul, needs_widening, strip};
use crate::cpu::Cpu;
use crate::cpu::threads::share;
use crate::cpu::view::Matrix;
use crate::{Array, Result};

/// With fewer terms in each sum, a product waits longer for its result's memory than for `b`.
const FEW_TERMS: usize = 64;

/// Each thread takes an equal part of the multiply-adds, so that one large group delays no other.
pub(in crate::cpu) fn matmuls(cpu: &Cpu, products: &[[Array; 3]], adds: bool) -> Result<()> {
    if products.iter().any(|[a, ..]| needs_widening(a.dtype)) {
        return products
            .iter()
            .try_for_each(|[a, b, out]| matmul(cpu, a, b, adds.then_some(out), out));
    }
    let work = |[a, _, out]: &[Array; 3]| out.len() * a.shape[2];
    let total: usize = products.iter().map(work).sum();
    let parts = cpu.threads.parts(total / SPEEDUP, 1);
    // A group of few rows would only wait for its matrix, so the groups before it fetch that.
    let matrices = products.iter().map(|[a, b, out]| if a.shape[2] < FEW_TERMS { out } else { b });
    let matrices = Vec::from_iter(matrices.map(|it| Matrix::of(it, &[0])));
    cpu.threads.run(parts, &|part| {
        let (own, mut done) = (share(total, parts, part), 0);
        for (index, product @ [a, b, out]) in products.iter().enumerate() {
            let lines = out.shape[1].max(out.shape[2]);
            let [start, end] = [own.start, own.end].map(|edge: usize| {
                let line = edge.saturating_sub(done) / (work(product) / lines);
                line.next_multiple_of(STRIP).min(lines)
            });
            if start < end {
                let (addend, later) = (adds.then_some(out), &matrices[index + 1..]);
                // SAFETY: threads write disjoint strips of the results.
                unsafe { strip(cpu, [a, b], addend, out, 0, start..end, later)? };
            }
            done += work(product);
        }
        Ok(())
    })
}
