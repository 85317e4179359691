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
use super::threads::{pieces, share};
use super::view::{BLOCK, Block, Matrix};
use super::{Cpu, math};
use crate::backend::Backend;
use crate::{Array, Attention, DType, Dims, Dropout, Reduction, Result};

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
        let mut modifier = Modifier::of(attention, d);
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
                    if let Some(modifier) = &mut modifier {
                        modifier.apply(&head, query, &mut row[..visible]);
                        if vectorized!(simd::maximum(row)) == f32::NEG_INFINITY {
                            row.fill(0.0);
                            row_log_sums[i] = f32::NEG_INFINITY;
                            continue;
                        }
                    }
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
    d_bias: Option<&Array>,
) -> Result<()> {
    let sizes @ Sizes { t, s, d, .. } = Sizes::new(attention, q, k);
    let (groups, heads, block) = (&q.shape[..2], q.shape[2], QUERIES.min(t));
    let items = groups.iter().product();
    let parts = cpu.threads.parts(items, heads * t * s * d / 2);
    let d_bias = d_bias.map(|out| BiasGradient::new(out, q, parts)).transpose()?;
    let group_of = |item| match &d_bias {
        Some(d_bias) => d_bias.group_of(item, groups),
        None => unravel(item, groups),
    };
    cpu.threads.run(parts, &|thread| {
        let range = share(items, parts, thread);
        let tile = |rows, columns| Tile::new(cpu, rows, columns);
        let (mut keys, mut keys_t, mut values_t) = (tile(s, d)?, tile(d, s)?, tile(d, s)?);
        let (mut d_keys, mut d_values) = (tile(s, d)?, tile(s, d)?);
        let (mut queries, mut d_queries) = (tile(block, d)?, tile(block, d)?);
        let (mut results, mut d_results) = (tile(block, d)?, tile(block, d)?);
        let (mut weights, mut d_scores) = (tile(block, s)?, tile(block, s)?);
        let (mut words, mut kept) = (Block::new(), tile(1, s)?.values);
        kept.fill(1.0);
        let mut modifier = Modifier::of(attention, d);
        for item in range.clone() {
            let [group, next] = [item, (item + 1).min(range.end - 1)].map(group_of);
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
                    if let Some(modifier) = &mut modifier {
                        modifier.apply(&head, query, &mut weights[..visible]);
                        // Any finite number gives no weights to a query that sees no key.
                        if log_sum == f32::NEG_INFINITY {
                            log_sum = 0.0;
                        }
                    }
                    vectorized!({
                        if log_sum.abs() > LARGEST_LOG_SUM {
                            log_sum = remove_offset(weights, scale);
                        }
                        let mean = simd::dot(results.row(i, d), d_results.row(i, d));
                        softmax_grad(weights, d_scores, kept, [scale, log_sum, mean]);
                    });
                    if let Some(d_bias) = &d_bias {
                        // SAFETY: this is that thread, and `group_of` gave it the group.
                        unsafe { d_bias.add(thread, &head, query, &d_scores[..visible]) };
                    }
                    if let Some(Modifier { scale, .. }) = modifier {
                        vectorized!(d_scores.iter_mut().for_each(|it| *it *= scale));
                    }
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
    })?;
    d_bias.map_or(Ok(()), |d_bias| d_bias.finish(cpu))
}

#[derive(Clone, Copy)]
struct Sizes {
    t: usize,
    s: usize,
    d: usize,
    causal: bool,
    /// What the softmax multiplies by, which is 1 after a [`Modifier`].
    scale: f32,
}

impl Sizes {
    fn new(attention: &Attention, q: &Array, k: &Array) -> Sizes {
        let (t, s, d) = (q.shape[3], k.shape[2], q.shape[4]);
        let scale = if attention.modifies_scores() { 1.0 } else { attention.scale_for(d) as f32 };
        Sizes { t, s, d, causal: attention.causal, scale }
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

/// Turns dot products into scores: scales them, adds the bias, and hides what the mask hides.
struct Modifier<'a> {
    attention: &'a Attention,
    scale: f32,
    buffer: Block<f32>,
}

impl Modifier<'_> {
    fn of(attention: &Attention, width: usize) -> Option<Modifier<'_>> {
        let scale = attention.scale_for(width) as f32;
        attention.modifies_scores().then(|| Modifier { attention, scale, buffer: Block::new() })
    }

    /// `row` has one query's dot products, from the first key on.
    fn apply(&mut self, head: &[usize], query: usize, row: &mut [f32]) {
        let (Attention { bias, mask, .. }, scale) = (self.attention, self.scale);
        for keys in pieces(0..row.len(), BLOCK) {
            let (scores, buffer) = (&mut row[keys.clone()], self.buffer.first(keys.len()));
            let line = |array| Matrix::of(array, head).row(query).part(keys.clone());
            match bias {
                Some(bias) => {
                    let bias = line(bias).read(buffer);
                    vectorized!(for (score, &bias) in scores.iter_mut().zip(bias) {
                        *score = score.mul_add(scale, bias);
                    });
                }
                None => vectorized!(scores.iter_mut().for_each(|score| *score *= scale)),
            }
            if let Some(mask) = mask {
                let mask = line(mask).read(buffer);
                vectorized!(for (score, &seen) in scores.iter_mut().zip(mask) {
                    *score = if seen == 0.0 { f32::NEG_INFINITY } else { *score };
                });
            }
        }
    }
}

/// Where threads sum the gradient of a bias.
///
/// Groups that share a part of the bias are taken in a row, so only neighbouring threads add to
/// one element. Those get different copies, which are summed at the end in a fixed order.
struct BiasGradient<'a> {
    out: &'a Array,
    /// `[copy, batch, group, head, t, s]`, broadcast as the bias is.
    sums: Array,
    /// `[copy, ..out.shape]`, unless `out` is the only copy.
    copies: Option<Array>,
}

impl<'a> BiasGradient<'a> {
    fn new(out: &'a Array, q: &Array, threads: usize) -> Result<Self> {
        let groups = q.shape[0] * q.shape[1];
        let sharing = groups / (out.shape[0] * out.shape[1]);
        // The most threads whose shares can meet so many groups in a row.
        let count = threads.min((sharing - 1).div_ceil(groups / threads) + 1);
        let zeros = || Array::zeros(out.device(), DType::F32, &[&[count], out.shape()].concat());
        let copies = (count > 1).then(zeros).transpose()?;
        let all = [&[count], &q.shape[..4], &out.shape[4..]].concat();
        Ok(BiasGradient { out, sums: copies.as_ref().unwrap_or(out).broadcast_to(&all)?, copies })
    }

    /// The batch and group that come at this place in the order.
    fn group_of(&self, item: usize, groups: &[usize]) -> Dims {
        let (batches, is_shared_by_batches) = (groups[0], self.out.shape[0] == 1);
        match is_shared_by_batches {
            true => Dims::from_slice(&[item % batches, item / batches]),
            false => unravel(item, groups),
        }
    }

    /// Adds the gradient of one query's scores, from the first key on.
    ///
    /// # Safety
    /// The caller is that thread, and the head is in its share of the order of `group_of`.
    unsafe fn add(&self, thread: usize, head: &[usize; 3], query: usize, d_scores: &[f32]) {
        let index = [thread % self.sums.shape[0], head[0], head[1], head[2]];
        let row = Matrix::of(&self.sums, &index).row(query).part(0..d_scores.len());
        // SAFETY: every other thread that reaches this part of the bias has another copy.
        let sums: &mut [f32] = unsafe { row.as_mut_slice() }.expect("the sums are dense `f32`");
        vectorized!(sums.iter_mut().zip(d_scores).for_each(|(sum, term)| *sum += term));
    }

    fn finish(self, cpu: &Cpu) -> Result<()> {
        let Some(copies) = self.copies else { return Ok(()) };
        let (count, len) = (copies.shape[0], self.out.len());
        cpu.reduce(
            Reduction::Sum,
            &copies.reshape(&[1, count, len])?,
            &self.out.reshape(&[1, len])?,
        )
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
