// Kernels whose results depend on the order of a line: running sums, ranks and sorting.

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

// One pass of a merge sort of each row's positions: sorted runs of length `run` are merged in pairs.
// Each thread takes one position, and finds by bisection how many of the other run come before it.
// The first pass does not read `from`.
template <class T>
KERNEL merge_runs(i64 rows, i64 n, i64 run, i64 descending, const T* x, const i64* from, i64* to) {
    i64 row = thread_in_grid() / n, at = thread_in_grid() % n;
    if (row >= rows) return;
    x += row * n;
    auto position = [&](i64 place) { return run == 1 ? place : from[row * n + place]; };
    i64 own_start = at / run * run, other_start = own_start ^ run, own = position(at);
    auto mine = widen(x[own]);
    i64 low = 0, high = minimum(run, n - other_start);
    while (low < high) {
        i64 middle = (low + high) / 2;
        auto other = widen(x[position(other_start + middle)]);
        bool tied = other == mine || (other != other && mine != mine);
        bool above = other > mine || other != other;
        if (tied ? other_start < own_start : above == (descending != 0)) low = middle + 1;
        else high = middle;
    }
    to[row * n + minimum(own_start, other_start) + at - own_start + low] = own;
}
