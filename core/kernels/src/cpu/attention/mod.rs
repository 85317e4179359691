//! Attention, a block of queries at a time against only the keys that the block sees.
//!
//! Threads take whole heads going forward, and whole groups going backward, where the heads of a
//! group add to the same gradients. Operands are copied to dense `f32` scratch first. Their rows
//! lie far apart, so they are fetched ahead, a few for each query.

mod bias;
mod sight;
mod tile;

use self::bias::{BiasGradient, Modifier};
use self::sight::{QUERIES, QueryBlock, Sight};
use self::tile::{Tile, padded};
use super::copy::{copy_matrix, unravel};
use super::random::{self, LONGEST};
use super::simd::{self, vectorized};
use super::threads::share;
use super::view::{Block, Matrix};
use super::{Cpu, math};
use crate::ops::Band;
use crate::{Array, Attention, Dropout, Result};

/// A larger log-sum-exp is rounded too coarsely to give back the probabilities.
const LARGEST_LOG_SUM: f32 = 64.0;

pub(super) fn forward(
    cpu: &Cpu,
    attention: &Attention,
    [q, k, v]: [&Array; 3],
    out: &Array,
    log_sums: &Array,
) -> Result<()> {
    let (t, d, scale) = (q.shape[3], q.shape[4], softmax_scale(attention, q));
    let (heads, block, band) = (&q.shape[..3], QUERIES.min(t), Band::new(attention, t, k.shape[2]));
    // A window may reach only the end of a long cache.
    let reached = band.keys_of(0..t);
    let [k, v] = [&k.narrow(2, reached.clone())?, &v.narrow(2, reached.clone())?];
    let s = reached.len();
    cpu.threads.split(heads.iter().product(), t * s * d / 4, |range| {
        let tile = |rows, columns| Tile::new(cpu, q.dtype, rows, columns);
        let (mut keys_t, mut values) = (tile(d, s)?, tile(s, d)?);
        let (mut queries, mut scores, mut result) =
            (tile(block, d)?, tile(block, s)?, tile(block, d)?);
        let (mut words, mut row_log_sums) = (Block::new(), [0.0; QUERIES]);
        let (mut modifier, mut sight) = (Modifier::of(attention, d), Sight::new(attention, band));
        for item in range.clone() {
            let head = unravel(item, heads);
            sight.turn_to(head[0]);
            if s > 0 && (item == range.start || head[2] == 0) {
                keys_t.load_transposed(Matrix::of(k, &head[..2]), &mut values);
                values.load(Matrix::of(v, &head[..2]));
            }
            let next = unravel((item + 1).min(range.end - 1), heads);
            let [own, shared] = [[q, out], [k, v]];
            let ahead =
                [own.map(|x| Matrix::of(x, &head)), shared.map(|x| Matrix::of(x, &next[..2]))];
            for QueryBlock { queries: rows, keys: seen } in sight.blocks() {
                let n = rows.len();
                if seen.is_empty() {
                    result.values.fill(0.0);
                    row_log_sums.fill(f32::NEG_INFINITY);
                } else {
                    let loaded = seen.start - reached.start..seen.end - reached.start;
                    let (width, mut is_blind) = (padded(seen.len()), [false; QUERIES]);
                    scores.set_product(
                        queries.read(Matrix::of(q, &head).rows(rows.clone())),
                        keys_t.view(d, s).columns(loaded.clone()),
                    )?;
                    for (i, query) in rows.clone().enumerate() {
                        let [[q, out], [k, v]] = ahead;
                        q.fetch_row(query + block);
                        [out, k, v].iter().for_each(|x| x.fetch_row(query));
                        let (row, visible) = (scores.row(i, width), sight.columns(query, &seen));
                        if let Some(modifier) = &mut modifier {
                            let first = [query, seen.start + visible.start];
                            modifier.apply(&head, first, &mut row[visible.clone()]);
                        }
                        sight.hide(query, visible.clone(), row);
                        is_blind[i] = visible.is_empty()
                            || modifier.is_some()
                                && vectorized!(simd::maximum(row)) == f32::NEG_INFINITY;
                    }
                    row_log_sums = vectorized!(softmax(&mut scores, [n, width], scale));
                    for (i, query) in rows.clone().enumerate() {
                        if is_blind[i] {
                            scores.row(i, width).fill(0.0);
                            row_log_sums[i] = f32::NEG_INFINITY;
                        } else if let Some(dropout) = &attention.dropout {
                            let (row, visible) =
                                (scores.row(i, width), sight.columns(query, &seen));
                            let first = [query, seen.start + visible.start];
                            drop_out(dropout, &head, first, &mut words, &mut row[visible]);
                        }
                    }
                    result
                        .set_product(scores.view(n, seen.len()), values.view(s, d).rows(loaded))?;
                }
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
    let (t, s, d, scale) = (q.shape[3], k.shape[2], q.shape[4], softmax_scale(attention, q));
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
        let tile = |rows, columns| Tile::new(cpu, q.dtype, rows, columns);
        let (mut keys, mut keys_t, mut values_t) = (tile(s, d)?, tile(d, s)?, tile(d, s)?);
        let (mut d_keys, mut d_values) = (tile(s, d)?, tile(s, d)?);
        let (mut queries, mut d_queries) = (tile(block, d)?, tile(block, d)?);
        let (mut results, mut d_results) = (tile(block, d)?, tile(block, d)?);
        let (mut weights, mut d_scores) = (tile(block, s)?, tile(block, s)?);
        let (mut words, mut kept) = (Block::new(), tile(1, s)?.values);
        kept.fill(1.0);
        let mut modifier = Modifier::of(attention, d);
        let mut sight = Sight::new(attention, Band::new(attention, t, s));
        for item in range.clone() {
            let [group, next] = [item, (item + 1).min(range.end - 1)].map(group_of);
            let wanted_later = [(dk, &group), (dv, &group), (k, &next), (v, &next)]
                .map(|(x, group)| Matrix::of(x, group));
            keys.load(Matrix::of(k, &group));
            keys_t.load(keys.view(s, d).transposed());
            values_t.load_transposed(Matrix::of(v, &group), &mut d_values);
            d_keys.values.fill(0.0);
            d_values.values.fill(0.0);
            sight.turn_to(group[0]);
            for (head, taken) in (0..heads).flat_map(|h| sight.blocks().map(move |it| (h, it))) {
                let QueryBlock { queries: rows, keys: seen } = taken;
                let log_sums = Matrix::of(log_sums, &group).row(head);
                let (head, n, m) = ([group[0], group[1], head], rows.len(), seen.len());
                let part = |array| Matrix::of(array, &head).rows(rows.clone());
                if seen.is_empty() {
                    d_queries.values.fill(0.0);
                    // SAFETY: threads write disjoint groups.
                    unsafe { copy_matrix(d_queries.view(n, d), part(dq)) };
                    continue;
                }
                let (wanted_next, wanted_now) =
                    ([q, y, dy].map(|x| Matrix::of(x, &head)), part(dq));
                queries.load(part(q));
                results.load(part(y));
                d_results.load(part(dy));
                weights.set_product(queries.view(n, d), keys_t.view(d, s).columns(seen.clone()))?;
                d_scores
                    .set_product(d_results.view(n, d), values_t.view(d, s).columns(seen.clone()))?;
                for (i, query) in rows.clone().enumerate() {
                    wanted_now.fetch_row(i);
                    wanted_next.iter().for_each(|x| x.fetch_row(query + block));
                    wanted_later.iter().for_each(|x| x.fetch_row(query));
                    let (weights, d_scores) =
                        (weights.row(i, padded(m)), d_scores.row(i, padded(m)));
                    let visible = sight.columns(query, &seen);
                    let first = [query, seen.start + visible.start];
                    d_scores[..visible.start].fill(0.0);
                    d_scores[visible.end..].fill(0.0);
                    let kept = &mut kept[..weights.len()];
                    if let Some(dropout) = &attention.dropout {
                        kept.fill(1.0);
                        drop_out(dropout, &head, first, &mut words, &mut kept[visible.clone()]);
                    }
                    if let Some(modifier) = &mut modifier {
                        modifier.apply(&head, first, &mut weights[visible.clone()]);
                    }
                    sight.hide(query, visible.clone(), weights);
                    let mut log_sum: f32 = log_sums.get(query);
                    // Any finite number gives no weights to a query that sees no key.
                    if log_sum == f32::NEG_INFINITY {
                        log_sum = 0.0;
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
                        unsafe { d_bias.add(thread, &head, first, &d_scores[visible]) };
                    }
                    if let Some(Modifier { scale, .. }) = modifier {
                        vectorized!(d_scores.iter_mut().for_each(|it| *it *= scale));
                    }
                }
                d_values.add_product(
                    seen.start,
                    weights.view(n, m).transposed(),
                    d_results.view(n, d),
                )?;
                d_keys.add_product(
                    seen.start,
                    d_scores.view(n, m).transposed(),
                    queries.view(n, d),
                )?;
                d_queries.set_product(d_scores.view(n, m), keys.view(s, d).rows(seen))?;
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

/// What the softmax multiplies by, which is 1 after a [`Modifier`].
fn softmax_scale(attention: &Attention, q: &Array) -> f32 {
    if attention.modifies_scores() { 1.0 } else { attention.scale_for(q.shape[4]) as f32 }
}

/// Turns rows of scores into probabilities, and returns the log-sum-exps of the scaled scores. All
/// rows take each step together, so that none waits for the end of its own sum.
#[inline(always)]
fn softmax(scores: &mut Tile, [rows, width]: [usize; 2], scale: f32) -> [f32; QUERIES] {
    let (mut largest, mut totals) = ([0.0; QUERIES], [1.0; QUERIES]);
    for (row, most) in scores.rows(rows, width).zip(&mut largest) {
        *most = simd::largest_number(row);
    }
    for (row, most) in scores.rows(rows, width).zip(largest) {
        for score in row {
            *score = math::exp_weight((*score - most) * scale);
        }
    }
    for (row, total) in scores.rows(rows, width).zip(&mut totals) {
        *total = simd::sum(row);
    }
    for (row, total) in scores.rows(rows, width).zip(totals) {
        let inverse = total.recip();
        for weight in row {
            *weight *= inverse;
        }
    }
    for (most, total) in largest.iter_mut().zip(totals) {
        *most = most.mul_add(scale, math::ln(total));
    }
    largest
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

/// Applies one query's dropout mask, from the key `first` on.
fn drop_out(
    dropout: &Dropout,
    head: &[usize],
    [query, first]: [usize; 2],
    block: &mut Block<u32>,
    row: &mut [f32],
) {
    let (stream, threshold, scale) = (&dropout.stream, dropout.threshold(), dropout.scale() as f32);
    let offset: usize = head.iter().chain([&query]).zip(&stream.strides).map(|(i, s)| i * s).sum();
    for (start, piece) in (offset + first..).step_by(LONGEST).zip(row.chunks_mut(LONGEST)) {
        let position = stream.origin.wrapping_add(start as u64);
        let words = random::words(stream.key, position, piece.len(), block);
        vectorized!(for (x, &word) in piece.iter_mut().zip(words) {
            let kept = *x * scale;
            *x = if word < threshold { 0.0 } else { kept };
        });
    }
}
