// The two products of attention, on tensor cores:
//
//   start_dots(sums, own, other)     sums  = own * transpose(other)
//   start_mix(sums, weights, tile)   sums += weights * tile
//
// They may run in the background, in order. `finish<N>(sums)` waits for all but the last N, and
// must come before any other use of `sums`.

constexpr int DEPTH_STEPS = (HEAD + 15) / 16;

#if WGMMA

#define FOUR(use, s, e) use(s.at[e]), use(s.at[e + 1]), use(s.at[e + 2]), use(s.at[e + 3])
#define EIGHT(use, s, e) FOUR(use, s, e), FOUR(use, s, e + 4)
#define SUMS(use, s) EIGHT(use, s, 0), EIGHT(use, s, 8), EIGHT(use, s, 16), EIGHT(use, s, 24)
#define MULTIPLY                                                                    \
    "wgmma.mma_async.sync.aligned.m64n64k16.f32." ELEMENT "." ELEMENT               \
    " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, " \
    "%17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "

// Describes part of a panel: the 128-byte swizzle, 1024 bytes from one eight rows to the next, and
// the start. Sizes are in units of 16 bytes.
DEVICE u64 describe(u32 tile, int offset) {
    return 1ull << 62 | 64ull << 32 | (64u << 16 | (tile & 0x3ffff) / 16) + offset / 16;
}

// Keeps the compiler from moving a use of these registers across a fence or a wait.
DEVICE void pin(Sums& sums) { asm volatile("" : SUMS("+f", sums) :: "memory"); }

DEVICE void start_dots(Sums& sums, u32 own, u32 other) {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    EACH(step, DEPTH_STEPS) {
        const int offset = step / 4 * PANEL_BYTES + step % 4 * 32;
        const u64 a = describe(own, offset), b = describe(other, offset);
        if (step == 0) {
            asm volatile(MULTIPLY "%32, %33, 0, 1, 1, 0, 0;" : SUMS("=f", sums) : "l"(a), "l"(b));
        } else {
            asm volatile(MULTIPLY "%32, %33, 1, 1, 1, 0, 0;" : SUMS("+f", sums) : "l"(a), "l"(b));
        }
    }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int N> DEVICE void start_mix(Sums (&sums)[N], Weights weights, u32 tile) {
    EACH(i, 16) asm volatile("" : "+r"(weights.at[i]) :: "memory");
    EACH(panel, N) pin(sums[panel]);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    EACH(step, 4) EACH(panel, N) {
        const u32* a = &weights.at[step * 4];
        asm volatile(MULTIPLY "{%32, %33, %34, %35}, %36, 1, 1, 1, 1;"
                     : SUMS("+f", sums[panel])
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]),
                       "l"(describe(tile, panel * PANEL_BYTES + step * 16 * 128)));
    }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int PENDING> DEVICE void finish(Sums& sums) {
    asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory");
    pin(sums);
}

#else

// Adds a 16 x 16 x 16 product to eight of each thread's sums.
DEVICE void multiply_add(float* sums, const u32* a, const u32* b) {
    EACH(half, 2) multiply_add_8(sums + half * 4, a, b + half * 2);
}

DEVICE void start_dots(Sums& sums, u32 own, u32 other) {
    sums = {};
    EACH(step, DEPTH_STEPS) {
        u32 a[4], b[4];
        LOAD_MATRICES("", a, chunk_address(own, warp_row() + lane() % 16, step * 2 + lane() / 16));
        const int row = lane() % 8 + lane() / 16 * 8;
        const u32 rows = chunk_address(other, row, step * 2 + lane() / 8 % 2);
        EACH(part, 4) {
            LOAD_MATRICES("", b, rows + part * 16 * 128);
            multiply_add(&sums.at[part * 8], a, b);
        }
    }
}

template <int N> DEVICE void start_mix(Sums (&sums)[N], Weights weights, u32 tile) {
    EACH(step, 4) EACH(part, DEPTH_STEPS < 4 * N ? DEPTH_STEPS : 4 * N) {
        u32 b[4];
        const u32 rows = chunk_address(tile, lane() % 16, part * 2 + lane() / 16);
        LOAD_MATRICES(".trans", b, rows + step * 16 * 128);
        multiply_add(&sums[part / 4].at[part % 4 * 8], &weights.at[step * 4], b);
    }
}

template <int PENDING> DEVICE void finish(Sums&) {}

#endif

template <int PENDING, int N> DEVICE void finish(Sums (&sums)[N]) {
    EACH(panel, N) finish<PENDING>(sums[panel]);
}
