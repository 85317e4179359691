// Tiles of 64 rows, in shared memory and in registers.
//
// A block is four warps, each with 16 rows of a result. A tile is stored as panels of 64 columns,
// in which a row is eight chunks of 16 bytes and chunk `c` of row `r` lies at `c ^ r % 8`. That
// keeps `ldmatrix` free of bank conflicts, and is also the 128-byte swizzle of Hopper's `wgmma`.
// As the two instruction sets lay out registers alike, only the products differ.

constexpr int ROWS = 64;
constexpr int THREADS = 128;
constexpr int PANELS = HEAD > 128 ? 4 : (HEAD + 63) / 64;
constexpr int PANEL_BYTES = ROWS * 128;
constexpr int TILE_BYTES = PANELS * PANEL_BYTES;

// One head's rows in global memory. The stride is in bytes.
struct Matrix {
    char* base;
    u32 stride;
    int rows;

    DEVICE char* chunk(int row, int index) const {
        return base + index * 16 + (u64)(u32)row * stride;
    }
};

// A block's 64 x 64 sums. A thread has 32 of them, in two rows.
struct Sums {
    float at[32];
};

// The same, rounded to pairs of 16-bit floats.
struct Weights {
    u32 at[16];
};

DEVICE int lane() { return threadIdx.x % 32; }
DEVICE int warp_row() { return threadIdx.x / 32 * 16; }

// Where a thread's sum `e` lies: in which of its two rows, and in which row and column of the tile.
DEVICE constexpr int side_of(int e) { return e / 2 % 2; }
DEVICE int row_of(int side) { return warp_row() + lane() / 4 + side * 8; }
DEVICE int column_of(int e) { return e / 4 * 8 + e % 2 + lane() % 4 * 2; }

// The entry for the column of sum `e`. Neighbours are read together.
DEVICE float of_column(const float* entries, int e) {
    const float2 pair = *(const float2*)(entries + column_of(e / 2 * 2));
    return e % 2 == 0 ? pair.x : pair.y;
}

// Folds over the four threads that share a row.
DEVICE float row_sum(float x) {
    x += __shfl_xor_sync(~0u, x, 1);
    return x + __shfl_xor_sync(~0u, x, 2);
}

DEVICE float row_max(float x) {
    x = fmaxf(x, __shfl_xor_sync(~0u, x, 1));
    return fmaxf(x, __shfl_xor_sync(~0u, x, 2));
}

DEVICE Weights rounded(const Sums& sums) {
    Weights weights;
    EACH(i, 16) weights.at[i] = pack(sums.at[2 * i], sums.at[2 * i + 1]);
    return weights;
}

// Moving tiles.

DEVICE u32 chunk_address(u32 tile, int row, int chunk) {
    return tile + chunk / 8 * PANEL_BYTES + row * 128 + (chunk % 8 ^ row % 8) * 16;
}

// The whole block starts to copy the 64 rows from `first` on. What the matrix lacks is zero.
DEVICE void fetch_tile(u32 tile, const Matrix& matrix, int first) {
    const int row = threadIdx.x / 8, chunk = threadIdx.x % 8;
    const u32 to = chunk_address(tile, row, chunk);
    EACH(pass, ROWS * 8 / THREADS) EACH(panel, PANELS) {
        const int below = pass * THREADS / 8, index = panel * 8 + chunk;
        const bool present = first + row + below < matrix.rows && index < HEAD / 8;
        fetch_chunk(to + below * 128 + panel * PANEL_BYTES,
                    matrix.chunk(first + row + below, index), present);
    }
}

// Returns once all tiles have arrived, and every warp is done with the step before.
DEVICE void await_fetches() {
    await_chunks();
#if WGMMA
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
    __syncthreads();
}

// Writes the results, times a factor for each row, to the rows from `first` on. They pass
// through `tile`, which nothing may be reading, so that each store is a whole chunk. They are the N
// panels from `first_panel` on.
template <int N>
DEVICE void store_tile(const Matrix& matrix, int first, u32 tile, const Sums (&sums)[N],
                       const float (&factor)[2], int first_panel = 0) {
    EACH(panel, N) EACH(i, 16) {
        const float *pair = &sums[panel].at[2 * i], by = factor[i % 2];
        const u32 chunk = chunk_address(tile, row_of(i % 2), panel * 8 + i / 2);
        shared_at<u32>(chunk + lane() % 4 * 4) = pack(pair[0] * by, pair[1] * by);
    }
    __syncwarp();
    EACH(pass, 4) EACH(panel, N) {
        const int row = warp_row() + pass * 4 + lane() / 8, chunk = panel * 8 + lane() % 8;
        if (first + row < matrix.rows && first_panel * 8 + chunk < HEAD / 8) {
            const uint4 elements = shared_at<uint4>(chunk_address(tile, row, chunk));
            *(uint4*)matrix.chunk(first + row, first_panel * 8 + chunk) = elements;
        }
    }
}
