//! Times the kernels of a GPT-2 124M step (bf16, batch 16, sequence 1024) on GPU 0.
//!
//! `cargo bench -p oarlock-kernels --bench cuda`

use std::time::Instant;

use oarlock_kernels::DType::{BF16, F32};
use oarlock_kernels::{
    AdamW, Array, Attention, Binary, DType, Device, Distribution, Norm, Reduction, Result, Stream,
    Unary, Update, Window, cuda,
};

const TOKENS: usize = 16 * 1024;
const WIDTH: usize = 768;
const CLASSES: usize = 50257;
const REPEATS: u32 = 20;

fn main() -> Result<()> {
    let bench = match Device::cuda(0) {
        Ok(device) => Bench(device),
        Err(why) => {
            println!("skipped: {why}");
            return Ok(());
        }
    };
    println!("{}", cuda::Gpu::of(&bench.0).map_or("", |gpu| &gpu.info().name));
    bench.elementwise()?;
    bench.rows()?;
    bench.products()?;
    bench.optimizer()?;
    bench.attention()
}

/// What one call must do.
enum Work {
    Bytes(usize),
    Flops(usize),
}

use Work::{Bytes, Flops};

struct Bench(Device);

impl Bench {
    fn time<T>(&self, name: &str, work: Work, mut run: impl FnMut() -> Result<T>) -> Result<()> {
        (0..2).try_for_each(|_| run().map(drop))?;
        self.0.synchronize()?;
        let start = Instant::now();
        (0..REPEATS).try_for_each(|_| run().map(drop))?;
        let queued = start.elapsed() / REPEATS;
        self.0.synchronize()?;
        let [host, all] = [queued, start.elapsed() / REPEATS].map(|time| time.as_secs_f64() * 1e6);
        let rate = match work {
            Bytes(count) => format!("{:5.0} GB/s   ", count as f64 / all / 1e3),
            Flops(count) => format!("{:5.0} TFLOP/s", count as f64 / all / 1e6),
        };
        println!("{name:<34} {all:8.1} us {rate} host {host:6.1} us");
        Ok(())
    }

    fn normal(&self, dtype: DType, shape: &[usize]) -> Result<Array> {
        let stream = Stream { key: 1, origin: 0, strides: [1][..].into() };
        let flat = Array::random(&self.0, Distribution::Normal, &stream, &[shape.iter().product()]);
        flat?.cast(dtype)?.reshape(shape)
    }

    fn tokens(&self) -> Result<Array> {
        let ids: Vec<_> = (0..TOKENS).map(|at| (at * 7919 % CLASSES) as i64).collect();
        Array::from_slice(&self.0, &ids, &[TOKENS])
    }

    fn elementwise(&self) -> Result<()> {
        let shape = [TOKENS, 4 * WIDTH];
        let (x, y) = (self.normal(BF16, &shape)?, self.normal(BF16, &shape)?);
        let (bytes, wide, bias) = (x.bytes(), x.cast(F32)?, self.normal(BF16, &shape[1..])?);
        let with = |op, y: &Array| x.clone().binary(op, y.clone(), &shape, 0);
        self.time("add", Bytes(3 * bytes), || with(Binary::Add, &y))?;
        self.time("add a row", Bytes(2 * bytes), || with(Binary::Add, &bias))?;
        self.time("gelu", Bytes(2 * bytes), || x.clone().unary(Unary::Gelu))?;
        self.time("gelu gradient", Bytes(3 * bytes), || with(Binary::GeluGrad, &y))?;
        self.time("bf16 to f32", Bytes(3 * bytes), || x.cast(F32))?;
        self.time("f32 to bf16", Bytes(3 * bytes), || wide.cast(BF16))?;
        self.time("fill", Bytes(bytes), || Array::zeros(&self.0, BF16, &shape))?;
        let heads = x.reshape(&[16, 1024, 48, 64])?.permute(&[0, 2, 1, 3])?;
        self.time("copy runs of 64", Bytes(2 * bytes), || heads.contiguous())?;
        let parts = x.reshape(&[TOKENS, 4, WIDTH])?.permute(&[1, 0, 2])?;
        self.time("copy runs of 768", Bytes(2 * bytes), || parts.contiguous())?;
        self.time("transpose", Bytes(2 * bytes), || x.permute(&[1, 0])?.contiguous())?;
        self.time("one small launch", Bytes(2 * bias.bytes()), || bias.clone().unary(Unary::Neg))?;
        self.time("one small upload", Bytes(8), || Array::from_slice(&self.0, &[1i64], &[]))
    }

    fn rows(&self) -> Result<()> {
        let (x, dy) = (self.normal(BF16, &[TOKENS, WIDTH])?, self.normal(BF16, &[TOKENS, WIDTH])?);
        let (w, norm) = (self.normal(BF16, &[WIDTH])?, Norm { centered: true, eps: 1e-5 });
        self.time("norm", Bytes(2 * x.bytes()), || x.norm(norm, &w, Some(&w)))?;
        self.time("norm gradient", Bytes(3 * x.bytes()), || x.norm_grad(norm, &w, &dy, None))?;
        for width in [WIDTH, 3 * WIDTH, 4 * WIDTH] {
            let x = self.normal(BF16, &[TOKENS, width])?;
            let name = format!("sums of {width} columns");
            self.time(&name, Bytes(x.bytes()), || x.reduce(Reduction::Sum, &[0]))?;
        }

        let (table, window) =
            (self.normal(BF16, &[CLASSES, WIDTH])?, Window { start: 0, total: CLASSES, tag: 0 });
        let rows = self.tokens()?.reshape(&[TOKENS, 1])?.broadcast_to(x.shape())?;
        self.time("gather", Bytes(2 * x.bytes()), || table.gather(0, &rows, window))?;
        let (mut sums, values) = (vec![table.cast(F32)?], x.cast(F32)?);
        self.time("scatter_add, f32", Bytes(3 * values.bytes()), || {
            let sum = sums.remove(0).scatter_add(0, &rows, &values, window)?;
            sums.push(sum);
            Ok(())
        })?;

        let logits =
            self.normal(BF16, &[TOKENS, CLASSES.next_multiple_of(64)])?.narrow(1, 0..CLASSES)?;
        let (bytes, normalizers) = (logits.bytes(), logits.normalizers()?);
        let scales = self.normal(F32, &logits.shape()[..1])?;
        self.time("log-sum-exp", Bytes(bytes), || logits.normalizers())?;
        let (mut logits, labels) = (vec![logits], self.tokens()?);
        self.time("cross-entropy gradient", Bytes(2 * bytes), || {
            let grad = logits.remove(0).cross_entropy_grad(0, &labels, &normalizers, &scales)?;
            logits.push(grad);
            Ok(())
        })
    }

    fn products(&self) -> Result<()> {
        let swap = |x: &Array| x.permute(&[0, 2, 1]);
        for [k, n] in [
            [WIDTH, 3 * WIDTH],
            [WIDTH, 4 * WIDTH],
            [4 * WIDTH, WIDTH],
            [WIDTH, CLASSES],
            [WIDTH, 50256],
        ] {
            let (x, mut w) = (self.normal(BF16, &[1, TOKENS, k])?, self.normal(BF16, &[1, k, n])?);
            let mut bias = Some(self.normal(BF16, &[n])?);
            // The last layer multiplies by the transpose of the embeddings, with no bias.
            if n > 4 * WIDTH {
                (w, bias) = (swap(&w.reshape(&[1, n, k])?)?, None);
            }
            let (dy, flops) = (x.matmul(&w, None)?, 2 * TOKENS * k * n);
            let name = |pass| format!("matmul {k} to {n}, {pass}");
            self.time(&name("forward"), Flops(flops), || x.matmul(&w, bias.clone()))?;
            self.time(&name("dx"), Flops(flops), || dy.matmul(&swap(&w)?, None))?;
            self.time(&name("dw"), Flops(flops), || swap(&x)?.matmul(&dy, None))?;
            self.time(&name("dw'"), Flops(flops), || swap(&dy)?.matmul(&x, None))?;
        }
        let x = self.normal(F32, &[1, 4096, 4096])?;
        self.time("matmul 4096, f32", Flops(2 << 36), || x.matmul(&x, None))
    }

    fn optimizer(&self) -> Result<()> {
        let square = WIDTH * WIDTH;
        let block =
            [[3 * square, square, 4 * square, 4 * square, 3 * WIDTH, 4 * WIDTH], [WIDTH; 6]]
                .concat();
        let sizes = [block.repeat(12), vec![CLASSES * WIDTH, 1024 * WIDTH, WIDTH, WIDTH]].concat();
        let tensors = sizes.iter().map(|&size| self.normal(F32, &[size]));
        let (grads, bytes) =
            (tensors.collect::<Result<Vec<_>>>()?, 4 * sizes.iter().sum::<usize>());
        self.time("sums of squares, 148 tensors", Bytes(bytes), || {
            grads
                .iter()
                .try_for_each(|grad| grad.reduce(Reduction::WideSumOfSquares, &[0]).map(drop))
        })?;
        let step = AdamW { lr: 1e-3, betas: [0.9, 0.95], eps: 1e-8, weight_decay: 0.1 };
        let count = Array::from_slice(&self.0, &[1i64], &[])?;
        let fresh = |grad: &Array| Array::zeros(&self.0, F32, grad.shape());
        let states = grads.iter().map(|grad| Ok([fresh(grad)?, fresh(grad)?, fresh(grad)?]));
        let (mut states, scale) = (states.collect::<Result<Vec<_>>>()?, self.normal(F32, &[])?);
        self.time("AdamW, 148 tensors", Bytes(7 * bytes), || {
            let update = |(gradient, state)| Update {
                step,
                gradient,
                scale: scale.clone(),
                count: count.clone(),
                state,
            };
            states =
                Update::apply(grads.iter().cloned().zip(states.drain(..)).map(update).collect())?;
            Ok(())
        })
    }

    /// In `f32`, which tensor cores do not take.
    fn attention(&self) -> Result<()> {
        let (q, k) =
            (self.normal(F32, &[16, 12, 1, 1024, 64])?, self.normal(F32, &[16, 12, 1024, 64])?);
        let (attention, flops) =
            (Attention { causal: true, ..Attention::default() }, 2 * 1024 * q.len());
        let saved = attention.forward([&q, &k, &k])?;
        self.time("attention, f32", Flops(flops), || attention.forward([&q, &k, &k]))?;
        self.time("attention gradient, f32", Flops(flops * 5 / 2), || {
            attention.backward([&q, &k, &k], saved.each_ref(), &q)
        })
    }
}
