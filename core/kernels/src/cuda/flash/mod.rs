//! Attention on tensor cores, for 16-bit floats with heads of up to 256 elements.
//!
//! Anything else goes to the portable kernels, as do a bias and a mask.

#[cfg(test)]
mod tests;

use super::Gpu;
use super::compiler::{Kernel, Unit};
use super::gpu::parameters;
use super::launch::attention as portable;
use super::launch::sight::{HeldSight, Sight};
use super::nvidia::driver::Grid;
use crate::{Array, Attention, DType, Result};

pub(super) fn forward(
    gpu: &Gpu,
    attention: &Attention,
    qkv: [&Array; 3],
    out: &Array,
    log_sums: &Array,
) -> Result<()> {
    match Variant::choose(gpu, attention, &[&qkv, &[out]]).filter(|it| it.fits(gpu, Pass::Forward))
    {
        Some(variant) => variant.forward(gpu, attention, qkv, out, log_sums),
        None => portable::forward(gpu, attention, qkv, out, log_sums),
    }
}

pub(super) fn backward(
    gpu: &Gpu,
    attention: &Attention,
    qkv: [&Array; 3],
    forward: [&Array; 2],
    dy: &Array,
    out: [&Array; 3],
    d_bias: Option<&Array>,
) -> Result<()> {
    let variant = Variant::choose(gpu, attention, &[&qkv, &[forward[0], dy], &out]);
    match variant.filter(|it| it.fits(gpu, Pass::KeyGrad)) {
        Some(variant) => variant.backward(gpu, attention, qkv, forward, dy, out),
        None => portable::backward(gpu, attention, qkv, forward, dy, out, d_bias),
    }
}

static FLASH: Unit = Unit {
    name: "flash",
    text: concat!(
        "#line 1 \"instructions.cu\"\n",
        include_str!("instructions.cu"),
        "#line 1 \"sight.cu\"\n",
        include_str!("../cu/sight.cu"),
        "#line 1 \"tiles.cu\"\n",
        include_str!("tiles.cu"),
        "#line 1 \"products.cu\"\n",
        include_str!("products.cu"),
        "#line 1 \"problem.cu\"\n",
        include_str!("problem.cu"),
        "#line 1 \"attention.cu\"\n",
        include_str!("attention.cu"),
    ),
};

// These are as in `tiles.cu`.
const ROWS: usize = 64;
const THREADS: usize = 128;
const CHUNK_BYTES: usize = 16;
const PANEL_COLUMNS: usize = 64;

/// The floats that the gradient notes for each tile of queries.
const NOTES: usize = 2 * ROWS;

/// What a kernel is compiled for.
#[derive(Debug, Clone, Copy)]
struct Variant {
    dtype: DType,
    head: usize,
    dropout: bool,
    /// Takes a window, segments and a query offset.
    sparse: bool,
    /// Hopper's `wgmma`, in place of `mma.sync`.
    wgmma: bool,
}

#[derive(Clone, Copy)]
enum Pass {
    Forward,
    QueryGrad,
    KeyGrad,
}

impl Variant {
    /// The variant that takes all these arrays, of which the first has the queries.
    fn choose(gpu: &Gpu, attention: &Attention, arrays: &[&[&Array]]) -> Option<Variant> {
        let (dtype, head) = (arrays[0][0].dtype, arrays[0][0].shape[4]);
        let fits = matches!(dtype, DType::BF16 | DType::F16)
            && !attention.modifies_scores()
            && head <= 4 * PANEL_COLUMNS
            && (head * dtype.size()).is_multiple_of(CHUNK_BYTES)
            && arrays.iter().copied().flatten().all(|array| is_addressable(array));
        fits.then(|| Variant {
            dtype,
            head,
            dropout: attention.dropout.is_some(),
            sparse: attention.is_sparse(),
            wgmma: gpu.info().capability == [9, 0],
        })
    }

    fn forward(
        self,
        gpu: &Gpu,
        attention: &Attention,
        qkv: [&Array; 3],
        out: &Array,
        log_sums: &Array,
    ) -> Result<()> {
        let by_queries = HeldSight::of_queries(gpu, attention, qkv)?;
        let problem = Problem {
            by_queries: by_queries.sight,
            ..Problem::new(attention, qkv, [out, log_sums])
        };
        self.launch(gpu, Pass::Forward, &problem, out)
    }

    fn backward(
        self,
        gpu: &Gpu,
        attention: &Attention,
        qkv: [&Array; 3],
        forward: [&Array; 2],
        dy: &Array,
        out: [&Array; 3],
    ) -> Result<()> {
        let notes = Array::scratch(dy.device(), DType::F32, &[tiles(dy), NOTES])?;
        let by_queries = HeldSight::of_queries(gpu, attention, qkv)?;
        let by_keys = HeldSight::of_keys(gpu, attention, qkv)?;
        let problem = Problem {
            by_queries: by_queries.sight,
            by_keys: by_keys.sight,
            dy: view(dy),
            grads: out.map(view),
            notes: notes.address(),
            ..Problem::new(attention, qkv, forward)
        };
        self.launch(gpu, Pass::QueryGrad, &problem, out[0])?;
        self.launch(gpu, Pass::KeyGrad, &problem, out[1])
    }

    /// Whether a block may have the shared memory that it needs.
    fn fits(self, gpu: &Gpu, pass: Pass) -> bool {
        let kibibytes = match gpu.info().capability {
            [8, 0 | 7] => 163,
            [9..=11, _] => 227,
            _ => 99,
        };
        self.shared_bytes(pass) <= kibibytes << 10
    }

    /// Whether `attention.cu` has four `PANELS`.
    fn is_wide(self) -> bool {
        self.head > 2 * PANEL_COLUMNS
    }

    /// As each kernel's comment lays it out.
    fn shared_bytes(self, pass: Pass) -> usize {
        let panels = if self.is_wide() { 4 } else { self.head.div_ceil(PANEL_COLUMNS) };
        let tile = ROWS * panels * PANEL_COLUMNS * self.dtype.size();
        let slots = if self.is_wide() && !self.wgmma { 1 } else { 2 };
        match pass {
            Pass::Forward => (1 + 2 * slots) * tile,
            Pass::QueryGrad => (2 + 2 * slots) * tile,
            Pass::KeyGrad => (2 + 2 * slots) * tile + slots * NOTES * size_of::<f32>(),
        }
    }

    /// Starts the blocks for each tile of `result`.
    fn launch(self, gpu: &Gpu, pass: Pass, problem: &Problem, result: &Array) -> Result<()> {
        let shares = if self.is_wide() && matches!(pass, Pass::KeyGrad) { 2 } else { 1 };
        let (blocks, shared_bytes) = (shares * tiles(result), self.shared_bytes(pass));
        let grid = Grid { blocks, threads: [THREADS, 1], shared_bytes };
        // SAFETY: the problem has the sizes and strides of live arrays, which `choose` found
        // aligned. The blocks and the shared memory are as the kernel expects.
        unsafe { gpu.launch(&self.kernel(pass), grid, parameters![*problem]) }
    }

    fn kernel(self, pass: Pass) -> Kernel {
        let name = match pass {
            Pass::Forward => "flash_forward<>",
            Pass::QueryGrad => "flash_query_grad<>",
            Pass::KeyGrad => "flash_key_grad<>",
        };
        let Variant { dtype, head, dropout, sparse, wgmma } = self;
        let defines = format!(
            "#define ELEMENT \"{dtype}\"\n#define HEAD {head}\n\
             #define DROPOUT {dropout}\n#define SPARSE {sparse}\n#define WGMMA {wgmma}\n"
        );
        Kernel { defines, ..Kernel::new(&FLASH, name.into()) }
    }
}

/// Whether every row starts a chunk, and rows can be counted and stepped over in 32 bits.
fn is_addressable(array: &Array) -> bool {
    let view @ [.., row_bytes] = view(array);
    view.iter().all(|bytes| bytes.is_multiple_of(CHUNK_BYTES))
        && u32::try_from(row_bytes).is_ok()
        && array.shape[array.ndim() - 2] < 1 << 29
}

fn tiles(array: &Array) -> usize {
    let (heads, each) = array.shape.split_at(array.ndim() - 2);
    heads.iter().product::<usize>() * each[0].div_ceil(ROWS)
}

/// As in `problem.cu`.
type View = [usize; 5];

fn view(array: &Array) -> View {
    let stride = |dim: usize| match array.shape[dim] {
        1 => 0,
        _ => array.strides[dim] as usize * array.dtype.size(),
    };
    let (head, row) = if array.ndim() == 5 { (stride(2), stride(3)) } else { (0, stride(2)) };
    [array.address(), stride(0), stride(1), head, row]
}

/// As in `problem.cu`.
#[derive(Default)]
#[repr(C)]
struct Problem {
    qkv: [View; 3],
    out: View,
    dy: View,
    grads: [View; 3],
    log_sums: usize,
    notes: usize,
    key: u64,
    origin: u64,
    position_strides: [usize; 4],
    groups: u32,
    heads: u32,
    queries: i32,
    keys: i32,
    reach: i32,
    threshold: u32,
    keep_scale: f32,
    scale: f32,
    by_queries: Sight,
    by_keys: Sight,
}

impl Problem {
    fn new(attention: &Attention, qkv: [&Array; 3], [out, log_sums]: [&Array; 2]) -> Problem {
        let (queries, keys) = (out.shape[3] as i32, qkv[1].shape[2] as i32);
        let plain = Problem {
            qkv: qkv.map(view),
            out: view(out),
            log_sums: log_sums.address(),
            groups: out.shape[1] as u32,
            heads: out.shape[2] as u32,
            queries,
            keys,
            reach: if attention.causal { keys - queries } else { keys },
            keep_scale: 1.,
            scale: attention.scale.map_or((out.shape[4] as f32).sqrt().recip(), |it| it as f32),
            ..Problem::default()
        };
        let Some(dropout) = &attention.dropout else { return plain };
        Problem {
            key: dropout.stream.key,
            origin: dropout.stream.origin,
            position_strides: [0, 1, 2, 3].map(|dim| dropout.stream.strides[dim]),
            threshold: dropout.threshold(),
            keep_scale: dropout.scale() as f32,
            ..plain
        }
    }
}
