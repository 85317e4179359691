// The products that cuBLAS does not take, such as those of integers. A block computes one tile.

template <class T> struct Batch {
    Matrix<T> first;
    i64 stride;

    Matrix<T> operator[](i64 index) const {
        Matrix<T> matrix = first;
        matrix.start += index * stride;
        return matrix;
    }
};

// `addend` starts at null if there is none.
template <class T>
KERNEL matmul(Batch<const T> a, Batch<const T> b, Batch<const T> addend, Batch<T> out) {
    __shared__ Factors<Wide<T>, 32> factors;
    i64 across = ceil_div(out.first.columns, TILE), down = ceil_div(out.first.rows, TILE);
    i64 left = blockIdx.x % across * TILE, top = blockIdx.x / across % down * TILE;
    i64 batch = blockIdx.x / across / down;
    auto sums = factors.product(a[batch].from(top, 0), b[batch].from(0, left));
    if (addend.first.start) {
        auto extra = addend[batch].from(top, left);
        for_patch([&](int i, int j, int row, int column) {
            if (extra.has(row, column))
                sums.at[i][j] = add(sums.at[i][j], widen(extra(row, column)));
        });
    }
    store_patch(sums, out[batch].from(top, left));
}
