//! `topk`, which breaks ties as PyTorch does on the same kind of device. They decide the experts of
//! a router that starts at zero.
//!
//! On GPUs the first of equal scores wins. On CPUs the winner is a by-product of the selection and
//! the sort in GCC's standard library, so the same exchanges are made here.

use std::sync::LazyLock;

use crate::{CustomOp, DType, Element, Result, Shards, Tensor};

/// PyTorch selects with a heap if there are so many times more elements than it wants.
const HEAP_RATIO: usize = 64;
/// A selection, and a sort, stop partitioning at ranges of these lengths.
const SHORT: [usize; 2] = [3, 16];

/// The indices of the `k` largest along an axis.
pub(super) fn indices(x: &Tensor, k: usize, axis: isize, is_sorted: bool) -> Result<Tensor> {
    // The planner sees that layers are alike only if they have clones of one op.
    static OPS: LazyLock<[CustomOp; 2]> = LazyLock::new(|| {
        [false, true].map(|is_sorted| {
            let function = move |shards: &Shards| of_piece(shards, is_sorted);
            CustomOp::new("topk", "...N,...K->...K", function)
                .ignoring_regions()
                .returning(DType::I64)
        })
    });
    if k == 0 || x.shape().contains(&0) || (k as i64) > x.dim(axis)?.get()? {
        return Ok(x.topk(k, axis)?.1);
    }
    let x = x.transpose(axis, -1)?;
    OPS[usize::from(is_sorted)].apply(&[&x, &x.slice(-1, ..k as isize)?])?.transpose(axis, -1)
}

/// The second operand only has the shape of the result.
fn of_piece(shards: &Shards, is_sorted: bool) -> Result<Tensor> {
    let (x, shape) = (&shards[0], shards[1].shape());
    let (n, k) = (x.shape()[x.ndim() - 1], shape[shape.len() - 1]);
    if !x.mesh().world().device().is_host() {
        return Ok(x.topk(k, -1)?.1);
    }
    let chosen = match x.dtype().is_float() {
        true => of_rows(&x.to_vec::<f64>()?, [n, k], is_sorted),
        false => of_rows(&x.to_vec::<i64>()?, [n, k], is_sorted),
    };
    shards.layout().from_slice(&chosen, shape)
}

fn of_rows<T: Element>(values: &[T], [n, k]: [usize; 2], is_sorted: bool) -> Vec<i64> {
    let (mut row, mut chosen) = (Vec::new(), Vec::new());
    for values in values.chunks(n) {
        row.clear();
        row.extend(values.iter().copied().zip(0..));
        if k * HEAP_RATIO <= n {
            select_by_heap(&mut row, k);
        } else {
            select(&mut row, k - 1);
            sort(&mut row[..if is_sorted { k - 1 } else { 0 }]);
        }
        chosen.extend(row[..k].iter().map(|it| it.1));
    }
    chosen
}

/// A score and its index.
type Entry<T> = (T, i64);

/// NaN is above all.
fn beats<T: PartialOrd>((x, _): &Entry<T>, (y, _): &Entry<T>) -> bool {
    let is_nan = |it: &T| it.partial_cmp(it).is_none();
    x > y || is_nan(x) && !is_nan(y)
}

/// Quickselect, which puts the entry of this rank in its place.
fn select<T: Element>(entries: &mut [Entry<T>], rank: usize) {
    let mut range = 0..entries.len();
    while range.len() > SHORT[0] {
        let cut = range.start + partition(&mut entries[range.clone()]);
        range = if cut <= rank { cut..range.end } else { range.start..cut };
    }
    sort_stably(&mut entries[range]);
}

fn sort<T: Element>(entries: &mut [Entry<T>]) {
    let mut ranges = Vec::from_iter((entries.len() > SHORT[1]).then_some(0..entries.len()));
    while let Some(range) = ranges.pop() {
        let cut = range.start + partition(&mut entries[range.clone()]);
        ranges.extend(
            [range.start..cut, cut..range.end].into_iter().filter(|it| it.len() > SHORT[1]),
        );
    }
    sort_stably(entries);
}

fn sort_stably<T: Element>(entries: &mut [Entry<T>]) {
    entries.sort_by(|x, y| beats(y, x).cmp(&beats(x, y)));
}

/// Hoare's partition, around the median of the second, the middle and the last entry.
fn partition<T: Element>(entries: &mut [Entry<T>]) -> usize {
    let [a, b, c] = [1, entries.len() / 2, entries.len() - 1];
    let wins = |x: usize, y: usize| beats(&entries[x], &entries[y]);
    let median = match (wins(a, b), wins(b, c), wins(a, c)) {
        (true, true, _) | (false, false, false) => b,
        (true, false, true) | (false, true, false) => c,
        (true, false, false) | (false, _, true) => a,
    };
    entries.swap(0, median);
    let (pivot, mut low, mut high) = (entries[0], 1, entries.len());
    loop {
        low += entries[low..].iter().take_while(|it| beats(it, &pivot)).count();
        high -= 1 + entries[..high].iter().rev().take_while(|it| beats(&pivot, it)).count();
        if low >= high {
            return low;
        }
        entries.swap(low, high);
        low += 1;
    }
}

/// Keeps the best `k` so far in a heap whose root is the worst of them, and sorts it at the end.
fn select_by_heap<T: Element>(entries: &mut [Entry<T>], k: usize) {
    (0..k / 2).rev().for_each(|root| sift(&mut entries[..k], root));
    for index in k..entries.len() {
        if beats(&entries[index], &entries[0]) {
            entries.swap(0, index);
            sift(&mut entries[..k], 0);
        }
    }
    for last in (1..k).rev() {
        entries.swap(0, last);
        sift(&mut entries[..last], 0);
    }
}

/// Sinks an entry to a leaf past the worse children, and raises it again as far as it belongs.
fn sift<T: Element>(heap: &mut [Entry<T>], root: usize) {
    let mut at = root;
    while let Some(left) = heap.get(2 * at + 1) {
        let goes_right = heap.get(2 * at + 2).is_some_and(|right| !beats(right, left));
        let child = 2 * at + 1 + usize::from(goes_right);
        heap.swap(at, child);
        at = child;
    }
    while at > root && beats(&heap[(at - 1) / 2], &heap[at]) {
        heap.swap(at, (at - 1) / 2);
        at = (at - 1) / 2;
    }
}
