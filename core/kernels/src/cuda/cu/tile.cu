// Products of 64 x 64 tiles through shared memory, without tensor cores. A block is 16 x 16
// threads, and each holds the 4 x 4 patch at row 4 * threadIdx.y and column 4 * threadIdx.x.

constexpr int TILE = 64, PATCH = 4;

template <class T> struct Matrix {
    T* start;
    i64 rows, columns, row_stride, column_stride;

    Matrix transposed() const { return {start, columns, rows, column_stride, row_stride}; }
    // What lies from this row and column on.
    Matrix from(i64 row, i64 column) const {
        return {&(*this)(row, column), rows - row, columns - column, row_stride, column_stride};
    }
    T& operator()(i64 row, i64 column) const {
        return start[row * row_stride + column * column_stride];
    }
    bool has(i64 row, i64 column) const { return row < rows && column < columns; }
};

// Calls `visit(i, j, row, column)` for element [i][j] of this thread's patch.
template <class F> void for_patch(F visit) {
#pragma unroll
    for (int i = 0; i < PATCH; i++) {
#pragma unroll
        for (int j = 0; j < PATCH; j++)
            visit(i, j, threadIdx.y * PATCH + i, threadIdx.x * PATCH + j);
    }
}

template <class A> struct Patch {
    A at[PATCH][PATCH];
};

// The two factors of a product, each with the summed dimension first.
template <class A, int DEPTH> struct Factors {
    // Padding spreads a column over the banks.
    using Tile = A[DEPTH][TILE + PATCH];
    alignas(16) Tile left;
    alignas(16) Tile right;

    // Copies the first DEPTH x TILE elements of `source`, with zeros past its edges.
    template <class T> static void stage(Tile& tile, Matrix<T> source) {
        bool by_rows = source.column_stride == 1;
#pragma unroll 4
        for (int at = threadIdx.y * blockDim.x + threadIdx.x; at < DEPTH * TILE; at += THREADS) {
            int row = by_rows ? at / TILE : at % DEPTH, column = by_rows ? at % TILE : at / DEPTH;
            tile[row][column] = source.has(row, column) ? widen(source(row, column)) : 0;
        }
    }

    // Adds the transpose of `left` times `right`, between barriers.
    void accumulate(Patch<A>& sums, i64 depth) const {
        int steps = minimum<i64>(depth, DEPTH);
        __syncthreads();
#pragma unroll 4
        for (int k = 0; k < steps; k++) {
            for_patch([&](int i, int j, int row, int column) {
                sums.at[i][j] = add(sums.at[i][j], multiply(left[k][row], right[k][column]));
            });
        }
        __syncthreads();
    }

    // The first tile of `a` times `b`. The whole block must call this.
    template <class T> Patch<A> product(Matrix<T> a, Matrix<T> b) {
        Patch<A> sums = {};
        for (i64 k = 0; k < a.columns; k += DEPTH) {
            stage(left, a.from(0, k).transposed());
            stage(right, b.from(k, 0));
            accumulate(sums, a.columns - k);
        }
        return sums;
    }
};

template <class T> void store_patch(const Patch<Wide<T>>& patch, Matrix<T> out) {
    for_patch([&](int i, int j, int row, int column) {
        if (out.has(row, column)) out(row, column) = convert<T>(patch.at[i][j]);
    });
}
