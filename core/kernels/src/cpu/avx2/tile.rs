//! The innermost loop of a product: four rows of 24 results, summed in twelve registers.

use std::arch::asm;
use std::arch::x86_64::*;

use super::ahead::{Ahead, Run};
use super::pack::{Left, Right, panels};
use super::{LANES, LINE, Rows};

pub(super) const ROWS: usize = 4;
pub(super) const COLUMNS: usize = VECTORS * LANES;
const VECTORS: usize = 3;

/// A few lines of tiles: `out = addend + a b`.
pub(super) struct Strip {
    /// Rows, depth and columns.
    pub(super) sizes: [usize; 3],
    pub(super) a: Left,
    pub(super) b: Right,
    pub(super) addend: Option<Rows>,
    pub(super) out: Rows,
}

#[derive(Clone, Copy)]
struct Tile {
    depth: usize,
    columns: usize,
    a: Left,
    b: Rows,
    addend: Option<Rows>,
    out: Rows,
    ahead: Run,
}

/// Adds one column of `a` times one row of `b` to the sums, and moves on to the next.
#[rustfmt::skip]
macro_rules! step {
    () => {
        concat!(
            "vmovups ymm12, [{b}]\n",
            ".if {V} > 1\n vmovups ymm13, [{b} + 32]\n .endif\n",
            ".if {V} > 2\n vmovups ymm14, [{b} + 64]\n .endif\n",
            step!(0, "{a}", "ymm0", "ymm1", "ymm2"),
            step!(1, "{a} + {pitch}", "ymm3", "ymm4", "ymm5"),
            step!(2, "{a} + {pitch} * 2", "ymm6", "ymm7", "ymm8"),
            step!(3, "{a} + {pitch3}", "ymm9", "ymm10", "ymm11"),
            "add {a}, {a_step}\n",
            "add {b}, {b_pitch}",
        )
    };
    ($row:literal, $address:literal, $first:literal, $second:literal, $third:literal) => {
        concat!(
            ".if {R} > ", $row, "\n",
            "vbroadcastss ymm15, dword ptr [", $address, "]\n",
            "vfmadd231ps ", $first, ", ymm15, ymm12\n",
            ".if {V} > 1\n vfmadd231ps ", $second, ", ymm15, ymm13\n .endif\n",
            ".if {V} > 2\n vfmadd231ps ", $third, ", ymm15, ymm14\n .endif\n",
            ".endif\n",
        )
    };
}

impl Strip {
    /// Each tile also asks for a run of `ahead`.
    ///
    /// # Safety
    /// The matrices have the stated sizes, and nothing else uses `out` meanwhile.
    #[inline(never)]
    #[target_feature(enable = "avx2,fma")]
    pub(super) unsafe fn compute(&self, ahead: &mut Ahead) {
        let [m, depth, n] = self.sizes;
        // A panel of `b` stays in the first-level cache for all the rows.
        for (index, columns) in panels(n).enumerate() {
            let (mut a, b) = (self.a, self.b.panel(index, columns.start));
            for row in (0..m).step_by(ROWS) {
                let tile = Tile {
                    depth,
                    columns: columns.len(),
                    a,
                    b,
                    addend: self.addend.map(|addend| addend.from(row, columns.start)),
                    out: self.out.from(row, columns.start),
                    ahead: ahead.next(depth / LINE, b),
                };
                // SAFETY: each is given its own number of rows.
                unsafe {
                    match m - row {
                        1 => tile.compute::<1>(),
                        2 => tile.compute::<2>(),
                        3 => tile.compute::<3>(),
                        _ => tile.compute::<ROWS>(),
                    }
                }
                a.first.first = a.first.first.wrapping_offset(a.panel_len);
            }
        }
    }
}

impl Tile {
    #[inline]
    #[target_feature(enable = "avx2,fma")]
    unsafe fn compute<const R: usize>(self) {
        // SAFETY: each is given as many vectors as cover the columns.
        unsafe {
            match self.columns.div_ceil(LANES) {
                1 => self.compute_vectors::<R, 1>(),
                2 => self.compute_vectors::<R, 2>(),
                _ => self.compute_vectors::<R, VECTORS>(),
            }
        }
    }

    #[inline]
    #[target_feature(enable = "avx2,fma")]
    unsafe fn compute_vectors<const R: usize, const V: usize>(self) {
        let Tile { columns, addend, out, .. } = self;
        for row in 0..R {
            _mm_prefetch::<_MM_HINT_T0>(out.at(row, LANES - 1).cast());
            _mm_prefetch::<_MM_HINT_T0>(out.at(row, V * LANES - 1).cast());
        }
        // SAFETY: the caller gives matrices of the stated sizes.
        let sums = unsafe { self.sum::<R, V>() };
        // SAFETY: only the tile's own columns are read and written.
        unsafe {
            if columns == V * LANES {
                let store = |at, _, x| _mm256_storeu_ps(at, x);
                finish(sums, addend, out, |at, _| _mm256_loadu_ps(at), store);
            } else {
                let lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
                let left = |start: usize| _mm256_set1_epi32(columns as i32 - start as i32);
                let mask = |start| _mm256_cmpgt_epi32(left(start), lanes);
                let load = |at: *mut f32, start| _mm256_maskload_ps(at, mask(start));
                let store = |at, start, x| _mm256_maskstore_ps(at, mask(start), x);
                finish(sums, addend, out, load, store);
            }
        }
    }

    /// In assembly, because the compiler spills a sum to the stack once it unrolls this loop.
    #[inline]
    #[target_feature(enable = "avx2,fma")]
    unsafe fn sum<const R: usize, const V: usize>(self) -> [[__m256; V]; R] {
        let Tile { a: Left { first: a, step, .. }, b, ahead, .. } = self;
        let mut sums = [[_mm256_setzero_ps(); VECTORS]; ROWS];
        let bytes = |elements: isize| elements * size_of::<f32>() as isize;
        // SAFETY: it reads `depth` columns of `R` rows of `a`, and `V` vectors of `depth` rows of
        // `b`. Any address may be asked for ahead.
        unsafe {
            asm!(
                "sub {left}, {LINE}",
                "jl 3f",
                ".p2align 5",
                "2:",
                "prefetcht1 [{ahead}]",
                "add {ahead}, {ahead_step}",
                ".rept {LINE}",
                step!(),
                ".endr",
                "sub {left}, {LINE}",
                "jge 2b",
                "3:",
                "add {left}, {LINE}",
                "jz 5f",
                "4:",
                step!(),
                "dec {left}",
                "jnz 4b",
                "5:",
                R = const R,
                V = const V,
                LINE = const LINE,
                left = inout(reg) self.depth => _,
                a = inout(reg) a.first => _,
                b = inout(reg) b.first => _,
                ahead = inout(reg) ahead.first => _,
                ahead_step = in(reg) bytes(ahead.step),
                a_step = in(reg) bytes(step),
                b_pitch = in(reg) bytes(b.pitch),
                pitch = in(reg) bytes(a.pitch),
                pitch3 = in(reg) bytes(3 * a.pitch),
                inout("ymm0") sums[0][0], inout("ymm1") sums[0][1], inout("ymm2") sums[0][2],
                inout("ymm3") sums[1][0], inout("ymm4") sums[1][1], inout("ymm5") sums[1][2],
                inout("ymm6") sums[2][0], inout("ymm7") sums[2][1], inout("ymm8") sums[2][2],
                inout("ymm9") sums[3][0], inout("ymm10") sums[3][1], inout("ymm11") sums[3][2],
                out("ymm12") _, out("ymm13") _, out("ymm14") _, out("ymm15") _,
                options(nostack, readonly),
            );
        }
        std::array::from_fn(|row| std::array::from_fn(|vector| sums[row][vector]))
    }
}

/// `load` and `store` get the address of a vector and the column that it starts at.
#[inline]
#[target_feature(enable = "avx2,fma")]
fn finish<const R: usize, const V: usize>(
    mut sums: [[__m256; V]; R],
    addend: Option<Rows>,
    out: Rows,
    load: impl Fn(*mut f32, usize) -> __m256,
    store: impl Fn(*mut f32, usize, __m256),
) {
    if let Some(addend) = addend {
        for (row, sums) in sums.iter_mut().enumerate() {
            for (vector, sum) in sums.iter_mut().enumerate() {
                *sum = _mm256_add_ps(*sum, load(addend.at(row, vector * LANES), vector * LANES));
            }
        }
    }
    for (row, sums) in sums.iter().enumerate() {
        for (vector, &sum) in sums.iter().enumerate() {
            store(out.at(row, vector * LANES), vector * LANES, sum);
        }
    }
}
