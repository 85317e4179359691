// Kernels whose results depend on the order of a line: running sums and ranks.

// Each row of a block takes one line of [outer, n, inner], a pack for each thread at a time.
// A row is at most a warp wide.
template <class T> KERNEL cumsum(i64 lines, i64 n, i64 inner, const T* x, T* out) {
    using A = Wide<T>;
    constexpr int N = PACK<T>;
    i64 line = (i64)blockIdx.x * blockDim.y + threadIdx.y;
    i64 start = line / inner * n * inner + line % inner;
    A carried = 0;
    for (i64 first = 0; first < n; first += blockDim.x * N) {
        i64 at = first + threadIdx.x * N, left = line < lines ? n - at : 0;
        auto pack = Pack<T>::load(x + start + at * inner, inner, left);
        A total = 0, sum = carried;
#pragma unroll
        for (int i = 0; i < N; i++) total = add(total, pack[i]);
        // Groups of lanes double in size. The upper half of each adds the total of the lower.
        for (int mask = 1; mask < blockDim.x; mask *= 2) {
            A other = shuffle_xor(total, mask);
            if (threadIdx.x & mask) sum = add(sum, other);
            total = add(total, other);
        }
        carried = add(carried, total);
        auto sums = Pack<T>::rounding([&](int i) { return sum = add(sum, pack[i]); });
        sums.store(out + start + at * inner, inner, left);
    }
}

// Each thread counts the elements of its row that come before its own, and gives up at k.
template <class T> KERNEL top_k(i64 rows, i64 n, i64 k, const T* x, i64* out) {
    i64 row = thread_in_grid() / n, position = thread_in_grid() % n;
    if (row >= rows) return;
    x += row * n;
    auto mine = widen(x[position]);
    i64 rank = 0;
    for (i64 first = 0; first < n && rank < k; first += PACK<T>) {
        auto others = Pack<T>::load(x + first, 1, n - first);
#pragma unroll
        for (int i = 0; i < PACK<T>; i++) {
            auto other = others[i];
            bool tied = other == mine || (other != other && mine != mine);
            bool before = tied ? first + i < position : other > mine || other != other;
            rank += before && first + i < n;
        }
    }
    if (rank < k) out[row * k + rank] = position;
}
