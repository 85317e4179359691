//! Times the CPU kernels on the shapes of small language models, and `gemm` on the same products.
//!
//! `cargo bench -p oarlock-kernels --bench cpu -- [FILTER] [THREADS]`

use std::cell::RefCell;
use std::collections::VecDeque;
use std::time::{Duration, Instant};

use oarlock_kernels::{
    AdamW, Array, Attention, Binary, Chain, DType, Device, Distribution, Dropout, Link, Norm,
    Reduction, Result, Segments, Stream, Unary, Update,
};

const TIME_PER_CASE: Duration = Duration::from_millis(60);
const LEAST_ROUNDS: usize = 3;
const COLD_BYTES: usize = 64 << 20;
const SEQUENCE: usize = 128;
const HEAD: usize = 64;

struct Bench {
    device: Device,
    filter: String,
}

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1).filter(|argument| argument != "--bench");
    let filter = arguments.next().unwrap_or_default();
    let threads = arguments.next().map_or(1, |text| text.parse().expect("THREADS is a number"));
    let bench = Bench { device: Device::cpu(threads)?, filter };
    for (tokens, width) in [(512, 256), (256, 768), (512, 768)] {
        for [inputs, outputs] in [[width, width], [width, 4 * width], [4 * width, width]] {
            bench.product("x W", [tokens, inputs, outputs], [false, false])?;
            bench.product("dy W'", [tokens, outputs, inputs], [false, true])?;
            bench.product("x' dy", [inputs, tokens, outputs], [true, false])?;
        }
    }
    bench.product("vocabulary x W'", [256, 768, 50257], [false, true])?;
    bench.product("vocabulary dy W", [256, 50257, 768], [false, false])?;
    bench.product("vocabulary dy' x", [50257, 256, 768], [true, false])?;
    let skewed = [612, 2, 394, 24, 3, 13, 20, 173, 130, 21, 0, 17, 1, 82, 238, 318];
    for sizes in [[256, 128], [128, 256]] {
        bench.experts("even", &[128; 16], sizes)?;
        bench.experts("skewed", &skewed, sizes)?;
    }
    bench.attention(4, [12, 1], SEQUENCE)?;
    bench.attention(4, [2, 2], SEQUENCE)?;
    bench.attention(1, [4, 1], 8 * SEQUENCE)?;
    bench.chains(1024, 256)?;
    bench.passes(2048, HEAD)?;
    bench.passes(512, 256)?;
    bench.passes(256, 50257)
}

impl Bench {
    fn product(&self, name: &str, [m, k, n]: [usize; 3], transposed: [bool; 2]) -> Result<()> {
        let name = format!("matmul {name} {m}x{k}x{n}");
        if !name.contains(&self.filter) {
            return Ok(());
        }
        let operand = |rows: usize, columns: usize, transposed| match transposed {
            true => Ok((self.normal(&[1, columns, rows])?.permute(&[0, 2, 1])?, [1, rows])),
            false => Ok((self.normal(&[1, rows, columns])?, [columns, 1])),
        };
        let (a, a_strides) = operand(m, k, transposed[0])?;
        let (b, b_strides) = operand(k, n, transposed[1])?;
        // A model's weights and saved activations come from memory, not from the cache.
        let stored = if transposed[1] { [0, 2, 1] } else { [0, 1, 2] };
        let copy = |_| b.permute(&stored)?.unary(Unary::Neg)?.permute(&stored);
        let copies = (0..COLD_BYTES.div_ceil(b.bytes())).map(copy).collect::<Result<Vec<_>>>()?;
        let turns = RefCell::new(copies.iter().cycle());
        let next = || turns.borrow_mut().next().expect("there is a copy");
        let mut by_gemm = || {
            let out = Array::scratch(&self.device, DType::F32, &[m, n])?;
            let [to, a, b] = [&out, &a, next()].map(|array| array.address() as *mut f32);
            let [[a0, a1], [b0, b1]] = [a_strides, b_strides].map(|s| s.map(|s| s as isize));
            let (row, alone) = (n as isize, gemm::Parallelism::None);
            #[rustfmt::skip]
            // SAFETY: the three arrays have these shapes and strides, and `out` is unshared.
            unsafe {
                gemm::gemm(
                    m, n, k, to, 1, row, false, a, a1, a0, b, b1, b0,
                    0.0, 1.0, false, false, false, alone,
                );
            };
            Ok(())
        };
        let narrowed = |x: &Array, order| x.permute(order)?.cast(DType::BF16)?.permute(order);
        let narrow_a = narrowed(&a, if transposed[0] { &[0, 2, 1] } else { &[0, 1, 2] })?;
        let narrow = copies.iter().map(|it| narrowed(it, &stored)).collect::<Result<Vec<_>>>()?;
        let mut narrow = narrow.iter().cycle();
        let mut in_bf16 =
            || narrow_a.matmul(narrow.next().expect("there is a copy"), None).map(drop);
        let seconds =
            fastest([&mut || a.matmul(next(), None).map(drop), &mut in_bf16, &mut by_gemm])?;
        let [wide, narrow, theirs] = seconds.map(|seconds| (2 * m * k * n) as f64 / seconds / 1e9);
        println!(
            "{name:44}{wide:8.1} GFLOP/s, in bf16 {narrow:.1}, gemm on one thread {theirs:.1}"
        );
        Ok(())
    }

    fn experts(&self, load: &str, sizes: &[usize], [k, n]: [usize; 2]) -> Result<()> {
        let (rows, shape) = (sizes.iter().sum(), [sizes.len(), n, k]);
        let [forward, to_inputs, to_weights] =
            ["x W'", "dy W", "dy' x"].map(|kind| format!("experts, {load}, {kind}"));
        if ![&forward, &to_inputs, &to_weights].iter().any(|it| it.contains(&self.filter)) {
            return Ok(());
        }
        let (x, dy) = (self.normal(&[rows, k])?, self.normal(&[rows, n])?);
        let copies = 0..COLD_BYTES.div_ceil(4 * shape.iter().product::<usize>());
        let (weights, work) = (self.normal(&shape)?, &[rows, k, n]);
        let copies = copies.map(|_| weights.clone().unary(Unary::Neg));
        let mut copies = copies.collect::<Result<VecDeque<_>>>()?;
        for (name, rows, order) in [(forward, &x, [0, 2, 1]), (to_inputs, &dy, [0, 1, 2])] {
            let mut turns = copies.iter().cycle().map(|it| it.permute(&order));
            let mut next = || turns.next().expect("there is a copy");
            self.time(&name, work, || rows.grouped_matmul(&next()?, sizes, None))?;
        }
        self.time(&to_weights, work, || {
            // The result takes the memory that was used the longest ago.
            copies.pop_front();
            dy.grouped_outer(&x, sizes, DType::F32).map(|it| copies.push_back(it))
        })
    }

    fn chains(&self, rows: usize, width: usize) -> Result<()> {
        use Link::Input;
        let chain = |links: &[Link], swapped: &[usize]| Chain {
            links: links.iter().map(|&it| (it, DType::F32)).collect(),
            results: vec![links.len() - 1],
            swapped: swapped.to_vec(),
        };
        let (mul, add) = (|x, y| Link::Binary(Binary::Mul, x, y), Link::Binary(Binary::Add, 4, 5));
        let shape = &[rows, width];
        let inputs = vec![self.normal(shape)?, self.normal(shape)?];
        let swiglu = chain(&[Input(0), Input(1), Link::Unary(Unary::Silu, 0), mul(2, 1)], &[]);
        self.time("chain, SwiGLU", shape, || swiglu.evaluate(inputs.clone(), shape))?;
        // With a weight for each row, as in a mixture. The inputs come from memory.
        let [silu, slope] = [Link::Unary(Unary::Silu, 0), Link::Binary(Binary::SiluGrad, 0, 9)];
        let inputs = [0, 1, 2, 3].map(Input);
        let rest = [silu, mul(4, 1), mul(5, 2), mul(2, 3), mul(7, 4), mul(7, 1), slope];
        let back = Chain { results: vec![6, 8, 10], ..chain(&[&inputs[..], &rest].concat(), &[]) };
        let (weights, count) = (self.normal(&[rows, 1])?, COLD_BYTES / (12 * rows * width));
        let set = |_| (0..3).map(|_| self.normal(shape)).collect::<Result<Vec<_>>>();
        let mut sets = (0..count).map(set).collect::<Result<VecDeque<_>>>()?;
        self.time("chain, SwiGLU back", shape, || {
            let mut inputs = sets.pop_front().expect("there is a set");
            inputs.push(weights.clone());
            back.evaluate(inputs, shape).map(|it| sets.push_back(it))
        })?;
        let heads = self.normal(&[rows / SEQUENCE, SEQUENCE, width / HEAD, HEAD])?;
        let (heads, turns) = (heads.permute(&[0, 2, 1, 3])?, self.normal(&[SEQUENCE, HEAD])?);
        let inputs = vec![heads.clone(), turns.clone(), heads.clone(), turns];
        let links = [Input(0), Input(1), Input(2), Input(3), mul(0, 1), mul(2, 3), add];
        let (rotation, shape) = (chain(&links, &[2]), heads.shape());
        self.time("chain, rotation", shape, || rotation.evaluate(inputs.clone(), shape))
    }

    fn attention(&self, batch: usize, [groups, heads]: [usize; 2], t: usize) -> Result<()> {
        let q = self.normal(&[batch, t, groups, heads, HEAD])?.permute(&[0, 2, 3, 1, 4])?;
        let k = self.normal(&[batch, t, groups, HEAD])?.permute(&[0, 2, 1, 3])?;
        let scores = [batch, groups, heads, t, t];
        let dropout = Dropout { probability: 0.1, stream: stream(&scores) };
        let ids = Array::from_slice(
            &self.device,
            &Vec::from_iter((0..t as i64).map(|at| at / 100)),
            &[t],
        )?;
        let segments = Some(Segments { queries: ids.clone(), keys: ids });
        let (causal, qkv) = (Attention { causal: true, ..Attention::default() }, [&q, &k, &k]);
        for (name, attention) in [
            ("attention", causal.clone()),
            ("attention with dropout", Attention { dropout: Some(dropout), ..causal.clone() }),
            ("attention, segments of 100", Attention { segments, ..causal.clone() }),
            ("attention, window of 100", Attention { window: Some(100), ..causal }),
        ] {
            let forward = attention.forward(qkv)?;
            self.time(name, &scores, || attention.forward(qkv))?;
            self.time("  attention back", &scores, || {
                attention.backward(qkv, forward.each_ref(), &q)
            })?;
        }
        Ok(())
    }

    fn passes(&self, rows: usize, width: usize) -> Result<()> {
        let shape = &[rows, width];
        let (x, y, row) = (self.normal(shape)?, self.normal(shape)?, self.normal(&[width])?);
        let one = self.normal(&[])?;
        let binary = |op, y: &Array| x.clone().binary(op, y.clone(), shape, 0);
        self.time("tiny add", &[], || one.clone().binary(Binary::Add, one.clone(), &[], 0))?;
        self.time("zeros", shape, || Array::zeros(&self.device, DType::F32, shape))?;
        self.time("transpose", shape, || x.permute(&[1, 0])?.contiguous())?;
        self.time("to bf16", shape, || x.cast(DType::BF16))?;
        self.time("add", shape, || binary(Binary::Add, &y))?;
        self.time("add a row", shape, || binary(Binary::Add, &row))?;
        self.time("scale", shape, || binary(Binary::Mul, &one))?;
        self.time("gelu", shape, || x.clone().unary(Unary::Gelu))?;
        self.time("gelu back", shape, || binary(Binary::GeluGrad, &y))?;
        self.time("silu", shape, || x.clone().unary(Unary::Silu))?;
        self.time("column sums", shape, || x.reduce(Reduction::Sum, &[0]))?;
        self.time("sum of squares", shape, || x.reduce(Reduction::SumOfSquares, &[0, 1]))?;
        self.time("log-sum-exp", shape, || x.reduce(Reduction::LogSumExp, &[1]))?;
        let (labels, scales) = (Array::iota(&self.device, 0..rows)?, self.normal(&[rows])?);
        let normalizers = x.normalizers()?;
        self.time("cross-entropy back", shape, || {
            x.clone().cross_entropy_grad(0, &labels, &normalizers, &scales)
        })?;
        for (name, bias) in [("layer norm", Some(&row)), ("RMS norm", None)] {
            let norm = Norm { centered: bias.is_some(), eps: 1e-5 };
            self.time(name, shape, || x.norm(norm, &row, bias))?;
            self.time(&format!("{name} back"), shape, || x.norm_grad(norm, &row, &y, None))?;
        }
        let dropout = Dropout { probability: 0.1, stream: stream(shape) };
        self.time("dropout", shape, || x.dropout(&dropout))?;
        self.time("normal", shape, || self.normal(shape))?;
        let step = AdamW { lr: 1e-3, betas: [0.9, 0.99], eps: 1e-8, weight_decay: 0.1 };
        let count = Array::from_slice(&self.device, &[1i64], &[])?;
        let mut states = vec![[y.clone(), y.clone(), y.unary(Unary::Abs)?]];
        self.time("adamw", shape, || {
            let (gradient, scale, count, state) =
                (x.clone(), one.clone(), count.clone(), states.remove(0));
            states = Update::apply(vec![Update { step, gradient, scale, count, state }])?;
            Ok(())
        })
    }

    fn time<T>(
        &self,
        name: &str,
        shape: &[usize],
        mut run: impl FnMut() -> Result<T>,
    ) -> Result<()> {
        let name = format!("{name} {shape:?}");
        if name.contains(&self.filter) {
            let [seconds] = fastest([&mut || run().map(drop)])?;
            let each = seconds * 1e9 / shape.iter().product::<usize>() as f64;
            println!("{name:44}{:8.1} µs, {each:.2} ns an element", seconds * 1e6);
        }
        Ok(())
    }

    fn normal(&self, shape: &[usize]) -> Result<Array> {
        Array::random(&self.device, Distribution::Normal, &stream(shape), shape)
    }
}

fn stream(shape: &[usize]) -> Stream {
    let strides = (1..=shape.len()).map(|dim| shape[dim..].iter().product()).collect();
    Stream { key: 1, origin: 0, strides }
}

/// The least seconds that each rival took, in interleaved rounds.
fn fastest<const N: usize>(mut rivals: [&mut dyn FnMut() -> Result<()>; N]) -> Result<[f64; N]> {
    let (start, mut rounds, mut best) = (Instant::now(), 0, [f64::INFINITY; N]);
    while rounds < LEAST_ROUNDS || start.elapsed() < TIME_PER_CASE {
        for (run, best) in rivals.iter_mut().zip(&mut best) {
            let start = Instant::now();
            run()?;
            *best = best.min(start.elapsed().as_secs_f64());
        }
        rounds += 1;
    }
    Ok(best)
}
