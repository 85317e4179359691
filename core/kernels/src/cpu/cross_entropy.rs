//! Cross-entropy and its gradient.

use super::elementwise::operand;
use super::number::Float;
use super::simd::{self, vectorized};
use super::threads::pieces;
use super::view::{BLOCK, Block, Line, Matrix};
use super::{Cpu, math};
use crate::{Array, Fault, Result, Window};

pub(super) fn losses<T: Float>(
    cpu: &Cpu,
    (classes, ignored): (Window, i64),
    logits: &Array,
    per_row: [&Array; 2],
    out: &Array,
) {
    let ([labels, normalizers], out) = (per_row.map(Line::of), Line::of(out));
    for row in 0..out.len() {
        let (label, logits) = (labels.get::<i64>(row), Matrix::of(logits, &[]).row(row));
        let class = usize::try_from(label).ok().filter(|&it| it < classes.total);
        if class.is_none() && label != ignored {
            cpu.record(Fault { tag: classes.tag, value: label });
        }
        let held =
            class.and_then(|it| it.checked_sub(classes.start)).filter(|&it| it < logits.len());
        let [most, log_sum]: [T; 2] = [0, 1].map(|term| normalizers.get(2 * row + term));
        let loss = held.map_or(T::ZERO, |column| most - logits.get(column) + log_sum);
        // SAFETY: `out` is this call's alone.
        unsafe { out.part(row..row + 1).store(&[loss]) };
    }
}

pub(super) fn gradient(
    cpu: &Cpu,
    first_class: usize,
    logits: &Array,
    per_row: [&Array; 3],
    out: &Array,
) -> Result<()> {
    let (rows, classes) = (out.shape[0], out.shape[1]);
    let [labels, normalizers, scales] = per_row.map(Line::of);
    cpu.threads.split(rows, 2 * classes, |rows| {
        let (mut x_block, mut out_block) = (Block::<f32>::new(), Block::new());
        for row in rows {
            let label = usize::try_from(labels.get::<i64>(row)).ok();
            let [most, log_sum]: [f32; 2] = [0, 1].map(|term| normalizers.get(2 * row + term));
            let scale: f32 = scales.get(row);
            let lines = [logits, out].map(|array| Matrix::of(array, &[]).row(row));
            for piece in pieces(0..classes, BLOCK) {
                let [x, out] = lines.map(|line| line.part(piece.clone()));
                let x = operand(x, out, &mut x_block);
                let hit = label.and_then(|label| label.checked_sub(first_class + piece.start));
                let differentiate = |out: &mut [f32]| {
                    vectorized!(for part in simd::fetching_next(out) {
                        for (out, x) in out[part.clone()].iter_mut().zip(&x[part]) {
                            *out = math::exp_weight(x - most - log_sum) * scale;
                        }
                    });
                    if let Some(hit) = hit.filter(|&hit| hit < x.len()) {
                        out[hit] = (x[hit] - most - log_sum).exp_m1() * scale;
                    }
                };
                // SAFETY: threads write disjoint rows, and `operand` has copied what overlaps.
                unsafe { out.write(out_block.first(x.len()), differentiate) };
            }
        }
        Ok(())
    })
}
