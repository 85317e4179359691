//! Attention, a block of queries at a time against only the keys that the block sees.
//!
//! Threads take whole heads going forward, and whole groups going backward, where the heads of a
//! group add to the same gradients. Operands are copied to dense `f32` scratch first. Their rows
//! lie far apart, so they are fetched ahead, a few for each query.

use super::allocator::Scratch;
use super::copy::{copy_matrix, unravel};
use super::matmul::product;
use super::random::{self, LONGEST};
use super::simd::{self, vectorized};
use super::threads::pieces;
use super::view::{Block, Matrix};
use super::{Cpu, math};
use crate::{Array, Attention, Dropout, Result};

/// Queries in a block. Fewer skip more of a causal mask, and more reuse each key better.
const QUERIES: usize = 32;
/// Floats in a cache line.
const LINE: usize = 16;
/// A larger log-sum-exp is rounded too coarsely to give back the probabilities.
const LARGEST_LOG_SUM: f32 = 64.0;

pub(super) fn forward(
    cpu: &Cpu,
    attention: &Attention,
    [q, k, v]: [&Array; 3],
    out: &Array,
    log_sums: &Array,
) -> Result<()> {
    let sizes @ Sizes { t, s, d, .. } = Sizes::new(attention, q, k);
    let (heads, block) = (&q.shape[..3], QUERIES.min(t));
    cpu.threads.split(heads.iter().product(), t * s * d / 4, |range| {
        let tile = |rows, columns| Tile::new(cpu, rows, columns);
        let (mut keys_t, mut values) = (tile(d, s)?, tile(s, d)?);
        let (mut queries, mut scores, mut result) =
            (tile(block, d)?, tile(block, s)?, tile(block, d)?);
        let (mut words, mut row_log_sums) = (Block::new(), [0.0; QUERIES]);
        for item in range.clone() {
            let head = unravel(item, heads);
            if item == range.start || head[2] == 0 {
                keys_t.load(Matrix::of(k, &head[..2]).transposed());
                values.load(Matrix::of(v, &head[..2]));
            }
            let next = unravel((item + 1).min(range.end - 1), heads);
            let [own, shared] = [[q, out], [k, v]];
            let ahead =
                [own.map(|x| Matrix::of(x, &head)), shared.map(|x| Matrix::of(x, &next[..2]))];
            for rows in pieces(0..t, block) {
                let (n, seen) = (rows.len(), sizes.seen_by(rows.end - 1));
                queries.load(Matrix::of(q, &head).rows(rows.clone()));
                scores.set_product(queries.view(n, d), keys_t.view(d, seen))?;
                for (i, query) in rows.clone().enumerate() {
                    let [[q, out], [k, v]] = ahead;
                    q.fetch_row(query + block);
                    [out, k, v].iter().for_each(|x| x.fetch_row(query));
                    let (row, visible) = sizes.masked(&mut scores, i, query, seen);
                    row_log_sums[i] = vectorized!(softmax(row, sizes.scale));
                    if let Some(dropout) = &attention.dropout {
                        drop_out(dropout, &head, query, &mut words, &mut row[..visible]);
                    }
                }
                result.set_product(scores.view(n, seen), values.view(seen, d))?;
                let log_sums = Matrix::of(log_sums, &head[..2]).row(head[2]).part(rows.clone());
                // SAFETY: threads write disjoint heads.
                unsafe {
                    copy_matrix(result.view(n, d), Matrix::of(out, &head).rows(rows));
                    log_sums.store(&row_log_sums[..n]);
                }
            }
        }
        Ok(())
    })
}

pub(super) fn backward(
    cpu: &Cpu,
    attention: &Attention,
    [q, k, v]: [&Array; 3],
    [y, log_sums]: [&Array; 2],
    dy: &Array,
    [dq, dk, dv]: [&Array; 3],
) -> Result<()> {
    let sizes @ Sizes { t, s, d, .. } = Sizes::new(attention, q, k);
    let (groups, heads, block) = (&q.shape[..2], q.shape[2], QUERIES.min(t));
    cpu.threads.split(groups.iter().product(), heads * t * s * d / 2, |range| {
        let tile = |rows, columns| Tile::new(cpu, rows, columns);
        let (mut keys, mut keys_t, mut values_t) = (tile(s, d)?, tile(d, s)?, tile(d, s)?);
        let (mut d_keys, mut d_values) = (tile(s, d)?, tile(s, d)?);
        let (mut queries, mut d_queries) = (tile(block, d)?, tile(block, d)?);
        let (mut results, mut d_results) = (tile(block, d)?, tile(block, d)?);
        let (mut weights, mut d_scores) = (tile(block, s)?, tile(block, s)?);
        let (mut words, mut kept) = (Block::new(), tile(1, s)?.values);
        kept.fill(1.0);
        for item in range.clone() {
            let [group, next] = [item, (item + 1).min(range.end - 1)].map(|it| unravel(it, groups));
            let wanted_later = [(dk, &group), (dv, &group), (k, &next), (v, &next)]
                .map(|(x, group)| Matrix::of(x, group));
            keys.load(Matrix::of(k, &group));
            keys_t.load(keys.view(s, d).transposed());
            values_t.load(Matrix::of(v, &group).transposed());
            d_keys.values.fill(0.0);
            d_values.values.fill(0.0);
            for (head, rows) in (0..heads).flat_map(|h| pieces(0..t, block).map(move |r| (h, r))) {
                let log_sums = Matrix::of(log_sums, &group).row(head);
                let head = [group[0], group[1], head];
                let (n, seen) = (rows.len(), sizes.seen_by(rows.end - 1));
                let part = |array| Matrix::of(array, &head).rows(rows.clone());
                let (wanted_next, wanted_now) =
                    ([q, y, dy].map(|x| Matrix::of(x, &head)), part(dq));
                queries.load(part(q));
                results.load(part(y));
                d_results.load(part(dy));
                weights.set_product(queries.view(n, d), keys_t.view(d, seen))?;
                d_scores.set_product(d_results.view(n, d), values_t.view(d, seen))?;
                for (i, query) in rows.clone().enumerate() {
                    wanted_now.fetch_row(i);
                    wanted_next.iter().for_each(|x| x.fetch_row(query + block));
                    wanted_later.iter().for_each(|x| x.fetch_row(query));
                    let (weights, visible) = sizes.masked(&mut weights, i, query, seen);
                    let d_scores = d_scores.row(i, weights.len());
                    d_scores[visible..].fill(0.0);
                    let kept = &mut kept[..weights.len()];
                    if let Some(dropout) = &attention.dropout {
                        kept.fill(1.0);
                        drop_out(dropout, &head, query, &mut words, &mut kept[..visible]);
                    }
                    let (mut log_sum, scale): (f32, f32) = (log_sums.get(query), sizes.scale);
                    vectorized!({
                        if log_sum.abs() > LARGEST_LOG_SUM {
                            log_sum = remove_offset(weights, scale);
                        }
                        let mean = simd::dot(results.row(i, d), d_results.row(i, d));
                        softmax_grad(weights, d_scores, kept, [scale, log_sum, mean]);
                    });
                }
                d_values.add_product(weights.view(n, seen).transposed(), d_results.view(n, d))?;
                d_keys.add_product(d_scores.view(n, seen).transposed(), queries.view(n, d))?;
                d_queries.set_product(d_scores.view(n, seen), keys.view(seen, d))?;
                // SAFETY: threads write disjoint groups.
                unsafe { copy_matrix(d_queries.view(n, d), part(dq)) };
            }
            // SAFETY: threads write disjoint groups.
            unsafe {
                copy_matrix(d_keys.view(s, d), Matrix::of(dk, &group));
                copy_matrix(d_values.view(s, d), Matrix::of(dv, &group));
            }
        }
        Ok(())
    })
}

#[derive(Clone, Copy)]
struct Sizes {
    t: usize,
    s: usize,
    d: usize,
    causal: bool,
    scale: f32,
}

impl Sizes {
    fn new(attention: &Attention, q: &Array, k: &Array) -> Sizes {
        let (t, s, d) = (q.shape[3], k.shape[2], q.shape[4]);
        Sizes { t, s, d, causal: attention.causal, scale: (d as f64).sqrt().recip() as f32 }
    }

    fn seen_by(self, query: usize) -> usize {
        if self.causal { query + 1 + self.s - self.t } else { self.s }
    }

    /// Row `i` of a block's scores with the hidden ones masked, and the number of the others. The
    /// row is padded so that loops over it have no remainder.
    fn masked<'a>(
        self,
        scores: &'a mut Tile,
        i: usize,
        query: usize,
        seen: usize,
    ) -> (&'a mut [f32], usize) {
        let (row, visible) = (scores.row(i, seen.next_multiple_of(2 * LINE)), self.seen_by(query));
        row[visible..].fill(f32::NEG_INFINITY);
        (row, visible)
    }
}

/// Turns scores into probabilities, and returns the log-sum-exp of the scaled scores.
#[inline(always)]
fn softmax(row: &mut [f32], scale: f32) -> f32 {
    let most = simd::largest_number(row);
    for score in row.iter_mut() {
        *score = math::exp_weight((*score - most) * scale);
    }
    let total = simd::sum(row);
    let inverse = total.recip();
    for weight in row.iter_mut() {
        *weight *= inverse;
    }
    most.mul_add(scale, total.ln())
}

/// Subtracts the largest score from all, and returns their new scaled log-sum-exp.
#[inline(always)]
fn remove_offset(row: &mut [f32], scale: f32) -> f32 {
    let most = simd::largest_number(row);
    for score in row.iter_mut() {
        *score -= most;
    }
    simd::sum_by(row, |score| math::exp_weight(score * scale)).ln()
}

/// Turns scores into the weights of the values, and the gradients of those weights into the
/// gradients of the scores. `kept` has dropout's factors, and `mean` is the result times its
/// gradient.
#[inline(always)]
fn softmax_grad(
    row: &mut [f32],
    grads: &mut [f32],
    kept: &[f32],
    [scale, log_sum, mean]: [f32; 3],
) {
    for ((score, grad), &kept) in row.iter_mut().zip(grads).zip(kept) {
        let probability = math::exp_weight(score.mul_add(scale, -log_sum));
        *score = probability * kept;
        *grad = probability * grad.mul_add(kept, -mean) * scale;
    }
}

/// Applies one query's dropout mask.
fn drop_out(
    dropout: &Dropout,
    head: &[usize],
    query: usize,
    block: &mut Block<u32>,
    row: &mut [f32],
) {
    let (stream, threshold, scale) = (&dropout.stream, dropout.threshold(), dropout.scale() as f32);
    let offset: usize = head.iter().chain([&query]).zip(&stream.strides).map(|(i, s)| i * s).sum();
    for (start, piece) in (offset..).step_by(LONGEST).zip(row.chunks_mut(LONGEST)) {
        let position = stream.origin.wrapping_add(start as u64);
        let words = random::words(stream.key, position, piece.len(), block);
        vectorized!(for (x, &word) in piece.iter_mut().zip(words) {
            let kept = *x * scale;
            *x = if word < threshold { 0.0 } else { kept };
        });
    }
}

/// A dense `f32` matrix in scratch memory.
struct Tile<'a> {
    cpu: &'a Cpu,
    values: Scratch<'a, f32>,
    pitch: usize,
}

impl<'a> Tile<'a> {
    fn new(cpu: &'a Cpu, rows: usize, columns: usize) -> Result<Self> {
        // An odd number of lines spreads a column over all the sets of the cache.
        let pitch = columns.next_multiple_of(2 * LINE) + LINE;
        Ok(Tile { cpu, values: cpu.allocator.scratch(rows.saturating_mul(pitch))?, pitch })
    }

    fn view(&mut self, rows: usize, columns: usize) -> Matrix<'_> {
        Matrix::in_slice(&mut self.values, [rows, columns], self.pitch)
    }

    fn row(&mut self, index: usize, len: usize) -> &mut [f32] {
        &mut self.values[index * self.pitch..][..len]
    }

    fn load(&mut self, source: Matrix) {
        let [rows, columns] = source.shape();
        // SAFETY: the tile is borrowed mutably.
        unsafe { copy_matrix(source, self.view(rows, columns)) };
    }

    fn set_product(&mut self, a: Matrix, b: Matrix) -> Result<()> {
        // SAFETY: the tile is borrowed mutably.
        unsafe { product(self.cpu, [a, b], None, self.view(a.shape()[0], b.shape()[1])) }
    }

    fn add_product(&mut self, a: Matrix, b: Matrix) -> Result<()> {
        let (cpu, sums) = (self.cpu, self.view(a.shape()[0], b.shape()[1]));
        // SAFETY: the tile is borrowed mutably.
        unsafe { product(cpu, [a, b], Some(sums), sums) }
    }
}
