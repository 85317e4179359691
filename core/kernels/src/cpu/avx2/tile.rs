//! The innermost loop of a product: six rows of sixteen results, summed in twelve registers.

use std::arch::asm;
use std::arch::x86_64::*;

use super::LANES;

pub(super) const ROWS: usize = 6;
pub(super) const COLUMNS: usize = 2 * LANES;
const UNROLL: usize = 4;

/// The first element of a matrix, and the elements from one row to the next.
#[derive(Clone, Copy)]
pub(super) struct Rows {
    pub(super) first: *mut f32,
    pub(super) pitch: isize,
}

/// `out = addend + a b`, for up to [`ROWS`] rows and [`COLUMNS`] columns.
pub(super) struct Tile {
    pub(super) rows: usize,
    pub(super) columns: usize,
    pub(super) depth: usize,
    pub(super) a: Rows,
    /// The elements from one column of `a` to the next.
    pub(super) a_step: isize,
    /// Has all [`COLUMNS`] columns, even if fewer are wanted.
    pub(super) b: Rows,
    pub(super) addend: Option<Rows>,
    pub(super) out: Rows,
}

impl Rows {
    #[inline(always)]
    pub(super) fn at(self, row: usize, column: usize) -> *mut f32 {
        self.first.wrapping_offset(row as isize * self.pitch).wrapping_add(column)
    }

    #[inline(always)]
    pub(super) fn from(self, row: usize, column: usize) -> Rows {
        Rows { first: self.at(row, column), ..self }
    }
}

/// Adds one column of `a` times one row of `b` to the sums, and moves on to the next.
#[rustfmt::skip]
macro_rules! step {
    () => {
        concat!(
            "vmovups ymm12, [{b}]\n",
            "vmovups ymm13, [{b} + 32]\n",
            step!(0, "{a}", "ymm0", "ymm1"),
            step!(1, "{a} + {pitch}", "ymm2", "ymm3"),
            step!(2, "{a} + {pitch} * 2", "ymm4", "ymm5"),
            step!(3, "{a} + {pitch3}", "ymm6", "ymm7"),
            step!(4, "{a} + {pitch} * 4", "ymm8", "ymm9"),
            step!(5, "{a} + {pitch5}", "ymm10", "ymm11"),
            "add {a}, {a_step}\n",
            "add {b}, {b_pitch}",
        )
    };
    ($row:literal, $address:literal, $low:literal, $high:literal) => {
        concat!(
            ".if {R} > ", $row, "\n",
            "vbroadcastss ymm14, dword ptr [", $address, "]\n",
            "vfmadd231ps ", $low, ", ymm14, ymm12\n",
            "vfmadd231ps ", $high, ", ymm14, ymm13\n",
            ".endif\n",
        )
    };
}

impl Tile {
    /// # Safety
    /// The matrices have the stated sizes, and nothing else uses `out` meanwhile.
    #[inline]
    #[target_feature(enable = "avx2,fma")]
    pub(super) unsafe fn compute(&self) {
        // SAFETY: each is given its own number of rows.
        unsafe {
            match self.rows {
                6 => self.compute_rows::<6>(),
                5 => self.compute_rows::<5>(),
                4 => self.compute_rows::<4>(),
                3 => self.compute_rows::<3>(),
                2 => self.compute_rows::<2>(),
                _ => self.compute_rows::<1>(),
            }
        }
    }

    #[inline(never)]
    #[target_feature(enable = "avx2,fma")]
    unsafe fn compute_rows<const R: usize>(&self) {
        for row in 0..R {
            _mm_prefetch::<_MM_HINT_T0>(self.out.at(row, COLUMNS - 1).cast());
        }
        // SAFETY: the caller gives matrices of the stated sizes.
        let sums = unsafe { self.sum::<R>() };
        // SAFETY: only the tile's own columns are read and written.
        unsafe {
            if self.columns == COLUMNS {
                self.finish(sums, |at, _| _mm256_loadu_ps(at), |at, _, x| _mm256_storeu_ps(at, x));
            } else {
                let lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
                let left = |start: usize| _mm256_set1_epi32(self.columns as i32 - start as i32);
                let mask = |start| _mm256_cmpgt_epi32(left(start), lanes);
                let load = |at: *mut f32, start| _mm256_maskload_ps(at, mask(start));
                self.finish(sums, load, |at, start, x| _mm256_maskstore_ps(at, mask(start), x));
            }
        }
    }

    /// In assembly, because the compiler spills a sum to the stack once it unrolls this loop.
    #[inline]
    #[target_feature(enable = "avx2,fma")]
    unsafe fn sum<const R: usize>(&self) -> [[__m256; 2]; R] {
        let mut sums = [[_mm256_setzero_ps(); 2]; ROWS];
        let bytes = |elements: isize| elements * size_of::<f32>() as isize;
        // SAFETY: it reads `depth` columns of `R` rows of `a`, and `depth` rows of `b`.
        unsafe {
            asm!(
                "sub {left}, {UNROLL}",
                "jl 3f",
                ".p2align 5",
                "2:",
                ".rept {UNROLL}",
                step!(),
                ".endr",
                "sub {left}, {UNROLL}",
                "jge 2b",
                "3:",
                "add {left}, {UNROLL}",
                "jz 5f",
                "4:",
                step!(),
                "dec {left}",
                "jnz 4b",
                "5:",
                R = const R,
                UNROLL = const UNROLL,
                left = inout(reg) self.depth => _,
                a = inout(reg) self.a.first => _,
                b = inout(reg) self.b.first => _,
                a_step = in(reg) bytes(self.a_step),
                b_pitch = in(reg) bytes(self.b.pitch),
                pitch = in(reg) bytes(self.a.pitch),
                pitch3 = in(reg) bytes(3 * self.a.pitch),
                pitch5 = in(reg) bytes(5 * self.a.pitch),
                inout("ymm0") sums[0][0], inout("ymm1") sums[0][1],
                inout("ymm2") sums[1][0], inout("ymm3") sums[1][1],
                inout("ymm4") sums[2][0], inout("ymm5") sums[2][1],
                inout("ymm6") sums[3][0], inout("ymm7") sums[3][1],
                inout("ymm8") sums[4][0], inout("ymm9") sums[4][1],
                inout("ymm10") sums[5][0], inout("ymm11") sums[5][1],
                out("ymm12") _, out("ymm13") _, out("ymm14") _,
                options(nostack, readonly),
            );
        }
        std::array::from_fn(|row| sums[row])
    }

    /// `load` and `store` get the address of a vector and the column that it starts at.
    #[inline]
    #[target_feature(enable = "avx2,fma")]
    fn finish<const R: usize>(
        &self,
        mut sums: [[__m256; 2]; R],
        load: impl Fn(*mut f32, usize) -> __m256,
        store: impl Fn(*mut f32, usize, __m256),
    ) {
        if let Some(addend) = self.addend {
            for (row, sums) in sums.iter_mut().enumerate() {
                sums[0] = _mm256_add_ps(sums[0], load(addend.at(row, 0), 0));
                sums[1] = _mm256_add_ps(sums[1], load(addend.at(row, LANES), LANES));
            }
        }
        let out = self.out;
        for (row, sums) in sums.iter().enumerate() {
            store(out.at(row, 0), 0, sums[0]);
            store(out.at(row, LANES), LANES, sums[1]);
        }
    }
}
