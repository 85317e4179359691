//! The innermost loop for AVX2: four rows of 24 results, summed in twelve registers.

use std::arch::asm;
use std::arch::x86_64::*;

use super::ahead::Ahead;
use super::pack::Left;
use super::strip::{Strip, Tile};
use super::{Isa, LINE, VECTORS};

pub(super) struct Avx2;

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

impl Isa for Avx2 {
    const LANES: usize = 8;
    const ROWS: usize = 4;
    const TERMS: usize = 1;
    const BLOCK: [usize; 2] = [256, 192];
    const WIDE_BLOCK: [usize; 2] = [192, 264];

    #[inline(never)]
    #[target_feature(enable = "avx2,fma")]
    unsafe fn strip(strip: &Strip, ahead: &mut Ahead) {
        // SAFETY: as for this function.
        unsafe { strip.compute::<Avx2>(ahead) }
    }

    #[inline]
    #[target_feature(enable = "avx2,fma")]
    unsafe fn tile<const R: usize, const V: usize>(tile: Tile) {
        let Tile { columns, out, .. } = tile;
        for row in 0..R {
            _mm_prefetch::<_MM_HINT_T0>(out.at(row, Self::LANES - 1).cast());
            _mm_prefetch::<_MM_HINT_T0>(out.at(row, V * Self::LANES - 1).cast());
        }
        // SAFETY: the caller gives matrices of the stated sizes.
        let sums = unsafe { sum::<R, V>(tile) };
        // SAFETY: only the tile's own columns are read and written.
        unsafe {
            if columns == V * Self::LANES {
                let add = |sum, at: *mut f32, _| _mm256_add_ps(sum, _mm256_loadu_ps(at));
                finish(tile, sums, add, |sum, at, _| _mm256_storeu_ps(at, sum));
            } else {
                let lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
                let left = |start: usize| _mm256_set1_epi32(columns as i32 - start as i32);
                let mask = |start| _mm256_cmpgt_epi32(left(start), lanes);
                finish(
                    tile,
                    sums,
                    |sum, at, start| _mm256_add_ps(sum, _mm256_maskload_ps(at, mask(start))),
                    |sum, at, start| _mm256_maskstore_ps(at, mask(start), sum),
                );
            }
        }
    }
}

/// Adds the addend to `sums` and stores them. Both functions get a sum, the address of its vector,
/// and the column that this starts at.
#[inline(always)]
fn finish<const R: usize, const V: usize>(
    Tile { addend, out, .. }: Tile,
    mut sums: [[__m256; V]; R],
    add_loaded: impl Fn(__m256, *mut f32, usize) -> __m256,
    store: impl Fn(__m256, *mut f32, usize),
) {
    let lanes = Avx2::LANES;
    if let Some(addend) = addend {
        for (row, sums) in sums.iter_mut().enumerate() {
            for (vector, sum) in sums.iter_mut().enumerate() {
                *sum = add_loaded(*sum, addend.at(row, vector * lanes), vector * lanes);
            }
        }
    }
    for (row, sums) in sums.iter().enumerate() {
        for (vector, &sum) in sums.iter().enumerate() {
            store(sum, out.at(row, vector * lanes), vector * lanes);
        }
    }
}

/// In assembly, because the compiler spills a sum to the stack once it unrolls this loop.
#[inline]
#[target_feature(enable = "avx2,fma")]
unsafe fn sum<const R: usize, const V: usize>(tile: Tile) -> [[__m256; V]; R] {
    let Tile { a: Left { first: a, step, .. }, b, ahead: [next_a, next_b], .. } = tile;
    let mut sums = [[_mm256_setzero_ps(); VECTORS]; Avx2::ROWS];
    let bytes = |elements: isize| elements * size_of::<f32>() as isize;
    // SAFETY: it reads `depth` columns of `R` rows of `a`, and `V` vectors of `depth` rows of
    // `b`. Any address may be asked for ahead.
    unsafe {
        asm!(
            "sub {left}, {LINE}",
            "jl 3f",
            ".p2align 5",
            "2:",
            "prefetcht1 [{next_a}]",
            "add {next_a}, {next_a_step}",
            "prefetcht1 [{next_b}]",
            "add {next_b}, {next_b_step}",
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
            left = inout(reg) tile.depth => _,
            a = inout(reg) a.first => _,
            b = inout(reg) b.first => _,
            next_a = inout(reg) next_a.first => _,
            next_a_step = in(reg) next_a.step,
            next_b = inout(reg) next_b.first => _,
            next_b_step = in(reg) next_b.step,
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
