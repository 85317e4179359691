//! A device that has no memory and computes nothing. It only lists what a real one would have to do.

mod work;

use std::any::Any;
use std::sync::{Arc, Mutex};

pub use self::work::Work;
use self::work::{DIVISION, EXP, RANDOM, SCALAR};
use crate::backend::Backend;
use crate::ops::{Band, Convolution, Residual};
use crate::{
    Array, Attention, Binary, Chain, DType, Device, Distribution, Divisor, Dropout, Fault,
    MemoryUse, Norm, Reduction, Result, Scalar, Side, Stream, Unary, Update, Window, Windows, lock,
};

/// Something that a [meta](Device::meta) device was asked for.
#[derive(Debug, Clone, Copy, PartialEq)]
#[allow(missing_docs)]
pub enum Event {
    Allocate {
        address: usize,
        bytes: usize,
    },
    Release {
        address: usize,
    },
    /// `flops` are those of matrix products and convolutions in `dtype`, and `bytes` are read or written.
    Kernel {
        flops: f64,
        bytes: f64,
        dtype: DType,
        work: Work,
    },
    /// This rank receives `bytes` among so many `ranks`, whose numbers lie within `reach`.
    Transfer {
        bytes: f64,
        ranks: usize,
        reach: usize,
    },
}

impl Event {
    /// A kernel that only reads or writes so many bytes.
    pub fn pass(bytes: f64) -> Event {
        let work = Work::Elements { operations: 0.0, lines: 1.0 };
        Event::Kernel { flops: 0.0, bytes, dtype: DType::F32, work }
    }
}

#[derive(Default)]
struct Meta {
    events: Mutex<Vec<Event>>,
    /// No two buffers ever get the same address.
    buffers: Mutex<usize>,
    stands_for_host: bool,
}

impl Device {
    /// A device on which a program of any size runs at once, with no values: all read as zero.
    pub fn meta() -> Device {
        Device::meta_for(false)
    }

    /// [`meta`](Device::meta), on which ops choose as they would on a CPU, or as on a GPU.
    pub fn meta_for(is_host: bool) -> Device {
        Device(Arc::new(Meta { stands_for_host: is_host, ..Meta::default() }))
    }

    /// Whether it is a CPU, or a meta device that stands for one.
    pub fn acts_as_host(&self) -> bool {
        self.as_meta().map_or_else(|| self.is_host(), |meta| meta.stands_for_host)
    }

    /// Whether it is from [`meta`](Device::meta).
    pub fn is_meta(&self) -> bool {
        self.as_meta().is_some()
    }

    /// Adds to a meta device's list of events.
    pub fn note(&self, event: Event) {
        self.as_meta().into_iter().for_each(|meta| lock(&meta.events).push(event));
    }

    /// Returns and clears a meta device's list of events.
    pub fn take_events(&self) -> Vec<Event> {
        self.as_meta().map(|it| std::mem::take(&mut *lock(&it.events))).unwrap_or_default()
    }

    fn as_meta(&self) -> Option<&Meta> {
        (&*self.0 as &dyn Any).downcast_ref()
    }
}

impl Meta {
    /// A kernel that reads or writes each array once.
    fn kernel(&self, flops: f64, work: Work, arrays: &[&Array]) -> Result<()> {
        let (bytes, dtype) = (distinct_bytes(arrays), arrays[0].dtype);
        lock(&self.events).push(Event::Kernel { flops, bytes, dtype, work });
        Ok(())
    }

    /// One with no matrix product, and with `each` operations for an element.
    fn pass(&self, each: f64, arrays: &[&Array]) -> Result<()> {
        self.kernel(0.0, Work::elementwise(each, arrays), arrays)
    }

    /// A [`pass`](Meta::pass) over each set of arrays, which a GPU makes in one launch.
    fn passes<'a>(&self, each: f64, mut sets: impl Iterator<Item = Vec<&'a Array>>) -> Result<()> {
        if self.stands_for_host {
            return sets.try_for_each(|arrays| self.pass(each, &arrays));
        }
        let bytes = sets.map(|arrays| distinct_bytes(&arrays)).reduce(|total, own| total + own);
        lock(&self.events).extend(bytes.map(Event::pass));
        Ok(())
    }

    /// A [`pass`](Meta::pass) over one row of `x` at a time.
    fn by_rows(&self, each: f64, x: &Array, arrays: &[&Array]) -> Result<()> {
        let rows = x.len() / x.shape.last().map_or(1, |&width| width.max(1));
        self.kernel(0.0, Work::elementwise(each, arrays).by_rows(rows), arrays)
    }

    /// The forward pass has two products for the scores that queries see, and the backward pass five.
    /// Segments are values, so they are not known to save anything.
    fn attend(
        &self,
        op: &Attention,
        is_gradient: bool,
        qkv @ [queries, keys, _]: [&Array; 3],
        others: &[&Array],
    ) -> Result<()> {
        let (t, width) = (queries.shape[3], queries.shape[4]);
        let scores = (queries.len() / t / width) as f64 * Band::new(op, t, keys.shape[2]).area();
        let per_score = Vec::from_iter(op.bias.iter().chain(&op.mask));
        let each = 4.0 * per_score.len() as f64 + RANDOM * f64::from(op.dropout.is_some());
        let flops = 2.0 * scores * width as f64 * if is_gradient { 5.0 } else { 2.0 };
        let work = Work::Attention { scores, operations: each * scores, is_gradient };
        self.kernel(flops, work, &[&qkv[..], &per_score, others].concat())
    }
}

/// An element that is repeated counts once.
fn distinct_bytes(arrays: &[&Array]) -> f64 {
    let distinct = |array: &&Array| {
        let sizes = array.shape.iter().zip(&array.strides).filter(|(_, stride)| **stride != 0);
        sizes.map(|(&size, _)| size as f64).product::<f64>() * array.dtype.size() as f64
    };
    arrays.iter().map(distinct).sum()
}

/// Implements kernels that have no matrix product, from the operations for each element, and the
/// arrays that each reads or writes.
macro_rules! one_pass {
    ($($name:ident($($parameters:tt)+) => $how:ident($($arguments:expr),+);)+) => {$(
        fn $name(&self, $($parameters)+) -> Result<()> {
            self.$how($($arguments),+)
        }
    )+};
}

impl Backend for Meta {
    fn name(&self) -> String {
        "no device".to_owned()
    }

    fn is_host(&self) -> bool {
        false
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }

    fn take_fault(&self) -> Result<Option<Fault>> {
        Ok(None)
    }

    fn memory_use(&self) -> MemoryUse {
        MemoryUse::default()
    }

    fn free_bytes(&self) -> Result<usize> {
        Ok(usize::MAX)
    }

    fn allocate(&self, bytes: usize) -> Result<usize> {
        let mut buffers = lock(&self.buffers);
        *buffers += 1;
        let address = *buffers << 10;
        lock(&self.events).push(Event::Allocate { address, bytes });
        Ok(address)
    }

    fn release(&self, address: usize, _: usize) {
        lock(&self.events).push(Event::Release { address });
    }

    fn download(&self, source: &Array, out: &mut [u8]) -> Result<()> {
        out.fill(0);
        self.pass(1.0, &[source])
    }

    fn argsort(&self, _: bool, x: &Array, out: &Array) -> Result<()> {
        let merges = x.shape[1].next_power_of_two().ilog2().max(1);
        (0..merges).try_for_each(|_| self.pass(SCALAR, &[x, out, out]))
    }

    fn matmul(&self, a: &Array, b: &Array, _: Option<&Array>, out: &Array) -> Result<()> {
        self.kernel(2.0 * out.len() as f64 * a.shape[2] as f64, Work::Product, &[a, b, out])
    }

    fn convolve(
        &self,
        conv: &Convolution,
        toward: Side,
        sides @ [x, _, y]: [&Array; 3],
        _: Option<&Array>,
    ) -> Result<()> {
        let [_, taps, positions] = conv.planes();
        let flops = 2.0 * y.len() as f64 * conv.depth() as f64;
        if conv.is_depthwise() {
            let work = Work::elementwise(2.0 * taps as f64, &[y]).by_rows(y.len() / y.shape[4]);
            return self.kernel(flops, work, &sides);
        }
        // A CPU's patches stay in its caches, and a GPU's pass through memory.
        let mut patches = None;
        if !self.stands_for_host {
            let dtype = if toward == Side::Input { x.dtype.widened() } else { x.dtype };
            let each = [conv.groups, conv.depth(), positions];
            let shape = [&[conv.images_at_once()], &each[..]].concat();
            let own = patches.insert(Array::scratch(x.device(), dtype, &shape)?);
            let all = own.bytes() as f64 * conv.images as f64 / conv.images_at_once() as f64;
            lock(&self.events).push(Event::pass(2.0 * (all + y.bytes() as f64)));
        }
        self.kernel(flops, Work::Product, &sides)
    }

    fn attention(&self, op: &Attention, qkv: [&Array; 3], out: &Array, _: &Array) -> Result<()> {
        self.attend(op, false, qkv, &[out])
    }

    fn attention_grad(
        &self,
        op: &Attention,
        qkv: [&Array; 3],
        forward: [&Array; 2],
        dy: &Array,
        out: [&Array; 3],
        d_bias: Option<&Array>,
    ) -> Result<()> {
        self.attend(op, true, qkv, &[&forward[..], &[dy], &out, d_bias.as_slice()].concat())
    }

    fn norm(
        &self,
        _: Norm,
        x: &Array,
        residual: Option<Residual>,
        _: &Array,
        _: Option<&Array>,
        out: &Array,
    ) -> Result<()> {
        let summed = residual.into_iter().flat_map(|it| [it.branch, it.sum]);
        self.by_rows(8.0, x, &Vec::from_iter([x, out].into_iter().chain(summed)))
    }

    fn copies(&self, pairs: &[[Array; 2]]) -> Result<()> {
        self.passes(1.0, pairs.iter().map(|pair| pair.iter().collect()))
    }

    fn sum_of_squares(&self, arrays: &[Array], _: &Array) -> Result<()> {
        let each = work::of_reduction(Reduction::WideSumOfSquares);
        self.passes(each, arrays.iter().map(|array| vec![array]))
    }

    fn adamw(&self, updates: &[Update]) -> Result<()> {
        let arrays = updates.iter().map(|Update { gradient, state, .. }| {
            [gradient].into_iter().chain(state).chain(state).collect()
        });
        self.passes(8.0 + 2.0 * DIVISION, arrays)
    }

    one_pass! {
        upload(_: &[u8], out: &Array) => pass(1.0, &[out]);
        fill(_: Scalar, out: &Array) => pass(1.0, &[out]);
        copy(source: &Array, out: &Array) => pass(1.0, &[source, out]);
        iota(_: i64, out: &Array) => pass(1.0, &[out]);
        random(_: Distribution, _: &Stream, out: &Array) => pass(RANDOM, &[out]);
        dropout(_: &Dropout, x: &Array, out: &Array) => pass(RANDOM, &[x, out]);
        unary(op: Unary, x: &Array, out: &Array) => pass(work::of_unary(op), &[x, out]);
        binary(op: Binary, [x, y]: [&Array; 2], _: u32, out: &Array)
            => pass(work::of_binary(op), &[x, y, out]);
        chain(chain: &Chain, inputs: &[Array], outs: &[Array])
            => pass(work::of_chain(chain), &Vec::from_iter(inputs.iter().chain(outs)));
        select([condition, x, y]: [&Array; 3], out: &Array) => pass(4.0, &[condition, x, y, out]);
        reduce(op: Reduction, x: &Array, out: &Array) => pass(work::of_reduction(op), &[x, out]);
        cross_entropies(_: Window, _: i64, _: &Array, per_row: [&Array; 2], out: &Array)
            => pass(SCALAR, &[per_row[0], per_row[1], out]);
        normalizers(x: &Array, out: &Array) => by_rows(EXP + 2.0, x, &[x, out]);
        cumsum(x: &Array, out: &Array) => pass(SCALAR, &[x, out]);
        top_k(x: &Array, out: &Array) => by_rows(SCALAR, x, &[x, out]);
        gather(_: Window, _: &Array, indices: &Array, out: &Array) => pass(1.0, &[indices, out, out]);
        scatter_add(_: Window, indices: &Array, values: &Array, _: &Array)
            => pass(1.0, &[indices, values, values, values]);
        sum_rows(source: &Array, indices: &Array, out: &Array)
            => by_rows(1.0, source, &[source, indices, out]);
        max_pool(windows: [Windows; 2], x: &Array, [out, positions]: [&Array; 2])
            => pass(work::of_pooling(windows), &[x, out, positions]);
        avg_pool(windows: [Windows; 2], _: Divisor, x: &Array, out: &Array)
            => pass(work::of_pooling(windows), &[x, out]);
        unpool(windows: [Windows; 2], _: Divisor, _: Option<&Array>, dy: &Array, out: &Array)
            => pass(work::of_pooling(windows), &[dy, out]);
        channel_sums(x: &Array, other: Option<&Array>, _: &Array, _: &Array)
            => by_rows(8.0, x, &Vec::from_iter([x].into_iter().chain(other)));
        channel_affine(x: &Array, other: Option<&Array>, _: &[Array], out: &Array)
            => by_rows(4.0, x, &Vec::from_iter([x, out].into_iter().chain(other)));
        norm_grad(_: Norm, [x, _, dy]: [&Array; 3], addend: Option<&Array>, out: [&Array; 2])
            => by_rows(20.0, x, &[&[x, dy, out[0]], addend.as_slice()].concat());
        cross_entropy_grad(_: usize, logits: &Array, _: [&Array; 3], out: &Array)
            => by_rows(EXP + 2.0, logits, &[logits, out]);
    }
}
