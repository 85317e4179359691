// Folds of [outer, n, inner] along n. A long n is cut into parts, for separate blocks.

// A fold starts from `of` its `neutral` element, and merges the folds `of` others.

template <class T> struct Sum : Total<Wide<T>> {
    static Wide<T> neutral() { return 0; }
    template <int N, class Values> static Sum of(const Values& x) {
        Sum sum = {{x[0]}};
#pragma unroll
        for (int i = 1; i < N; i++) sum.merge({x[i]});
        return sum;
    }
    Wide<T> result() const { return this->value; }
};

template <class T> struct SumOfSquares : Sum<T> {
    template <int N, class Values> static SumOfSquares of(const Values& x) {
        SumOfSquares sum = {};
#pragma unroll
        for (int i = 0; i < N; i++) sum.value += x[i] * x[i];
        return sum;
    }
};

template <class T> struct WideSumOfSquares : Sum<f64> {
    template <int N, class Values> static WideSumOfSquares of(const Values& x) {
        WideSumOfSquares sum = {};
#pragma unroll
        for (int i = 0; i < N; i++) sum.value += (f64)x[i] * x[i];
        return sum;
    }
};

template <class T, bool LARGEST> struct Extreme {
    Wide<T> value;

    static Wide<T> neutral() { return LARGEST ? lowest<Wide<T>>() : highest<Wide<T>>(); }
    template <int N, class Values> static Extreme of(const Values& x) {
        Extreme extreme = {x[0]};
#pragma unroll
        for (int i = 1; i < N; i++) extreme.merge({x[i]});
        return extreme;
    }
    void merge(Extreme other) {
        value = LARGEST ? maximum(value, other.value) : minimum(value, other.value);
    }
    Wide<T> result() const { return value; }
};
template <class T> using Max = Extreme<T, true>;
template <class T> using Min = Extreme<T, false>;

// `sum` is that of exp(x - shift()). Infinities and NaN reach the result through it.
template <class T> struct LogSumExp {
    using A = Wide<T>;
    A largest, sum;

    static A neutral() { return lowest<A>(); }
    template <int N, class Values> static LogSumExp of(const Values& x) {
        LogSumExp fold = {x[0], 0};
#pragma unroll
        for (int i = 1; i < N; i++) fold.largest = fmax(fold.largest, x[i]);
#pragma unroll
        for (int i = 0; i < N; i++) fold.sum += exp_for<T>(x[i] - fold.shift());
        return fold;
    }
    void merge(LogSumExp other) {
        A before = largest;
        largest = fmax(largest, other.largest);
        sum = sum * exp_for<T>(before - shift()) + other.sum * exp_for<T>(other.largest - shift());
    }
    A shift() const { return fabs(largest) < highest<A>() ? largest : 0; }
    A result() const { return shift() + log(sum); }
};

template <class Fold> Fold empty_fold() {
    decltype(Fold::neutral()) neutral[] = {Fold::neutral()};
    return Fold::template of<1>(neutral);
}

struct Extent {
    i64 outer, n, inner;
    i64 outer_stride, stride, inner_stride;
    i64 parts, part_length;
};

// The fold of elements `start` to `end` of a line, by a row of a block. Each thread has two packs
// in flight. The whole block must call this.
template <class Fold, class T> Fold fold_line(const T* x, i64 stride, i64 start, i64 end) {
    constexpr int N = PACK<T>;
    i64 step = blockDim.x * N;
    T padding = convert<T>(Fold::neutral());
    Fold fold = empty_fold<Fold>();
    for (i64 at = start + threadIdx.x * N; at < end; at += 2 * step) {
        auto first = Pack<T>::load(x + at * stride, stride, end - at, padding);
        auto second = Pack<T>::load(x + (at + step) * stride, stride, end - at - step, padding);
        fold.merge(Fold::template of<N>(first));
        fold.merge(Fold::template of<N>(second));
    }
    return across_row(fold);
}

// For any strides, and fastest if the one along n is 1. Each row of a block folds one part of one
// line. `out` is [outer, parts, inner], and a second launch folds the parts.
template <class Fold, class T, class Out> KERNEL reduce_rows(Extent e, const T* x, Out* out) {
    i64 result = (i64)blockIdx.x * blockDim.y + threadIdx.y;
    i64 inner = result % e.inner, part = result / e.inner % e.parts,
        outer = result / e.inner / e.parts;
    i64 end = outer < e.outer ? minimum(e.n, (part + 1) * e.part_length) : 0;
    x += outer * e.outer_stride + inner * e.inner_stride;
    Fold fold = fold_line<Fold>(x, e.stride, part * e.part_length, end);
    if (threadIdx.x == 0 && outer < e.outer) out[result] = convert<Out>(fold.result());
}

struct Lines {
    i64 count, n, line_stride, stride;
};

// Each row of a block takes one whole line, and writes the two terms of its log-sum-exp.
template <class T> KERNEL normalizers(Lines lines, const T* x, Wide<T>* out) {
    i64 line = (i64)blockIdx.x * blockDim.y + threadIdx.y, end = line < lines.count ? lines.n : 0;
    auto fold = fold_line<LogSumExp<T>>(x + line * lines.line_stride, lines.stride, 0, end);
    if (threadIdx.x > 0 || line >= lines.count) return;
    bool overflows = fold.largest == highest<Wide<T>>();
    out[2 * line] = fold.largest;
    out[2 * line + 1] = overflows ? fold.largest - fold.largest : log(fold.sum);
}

// Where blocks leave their parts for one another. A counter is zero between launches.
struct Meeting {
    u32* counters;
    volatile u32* words;
};

// Leaves the folds of this block's first row of threads at the `place`-th meeting of `parts` blocks.
// The last block to arrive gets those of all, merged in a fixed order, and returns true. The whole
// block must call this.
template <class S> bool meet(Meeting meeting, i64 place, i64 part, i64 parts, S empty, S& folds) {
    constexpr int WORDS = sizeof(S) / 4;
    static_assert(sizeof(S) % 4 == 0 && WORDS <= 16, "`launch/reduce.rs` makes room for 16 words");
    union {
        u32 words[WORDS];
        S value;
    } both = {};
    auto word = [&](i64 part, int index) {
        return meeting.words + ((place * parts + part) * WORDS + index) * blockDim.x + threadIdx.x;
    };
    both.value = folds;
#pragma unroll
    for (int i = 0; i < WORDS; i++) {
        if (threadIdx.y == 0) *word(part, i) = both.words[i];
    }
    __threadfence();
    __syncthreads();
    __shared__ bool is_last;
    if (threadIdx.x + threadIdx.y == 0) {
        is_last = atomicInc(meeting.counters + place, parts - 1) == parts - 1;
        __threadfence();
    }
    __syncthreads();
    if (!is_last) return false;
    folds = empty;
    for (i64 other = threadIdx.y; other < parts; other += blockDim.y) {
#pragma unroll
        for (int i = 0; i < WORDS; i++) both.words[i] = *word(other, i);
        folds.merge(both.value);
    }
    folds = across_column(folds);
    return true;
}

// For a stride of 1 along inner. Each column of a block folds one part of a pack of lines, and each
// thread has four packs in flight. `out` is [outer, inner].
template <class Fold, class T, class Out>
KERNEL reduce_columns(Extent e, const T* x, Out* out, Meeting meeting) {
    constexpr int N = PACK<T>, AHEAD = 4;
    i64 strips = ceil_div(e.inner, blockDim.x * N), slab = blockIdx.x / strips;
    i64 inner = (blockIdx.x % strips * blockDim.x + threadIdx.x) * N, left = e.inner - inner;
    i64 part = slab % e.parts, end = left > 0 ? minimum(e.n, (part + 1) * e.part_length) : 0;
    x += slab / e.parts * e.outer_stride + inner;
    T padding = convert<T>(Fold::neutral());
    Several<Fold, N> empty;
#pragma unroll
    for (Fold& fold : empty.at) fold = empty_fold<Fold>();
    auto folds = empty;
    for (i64 first = part * e.part_length + threadIdx.y; first < end; first += AHEAD * blockDim.y) {
        Pack<T> packs[AHEAD];
#pragma unroll
        for (int k = 0; k < AHEAD; k++) {
            i64 at = first + k * blockDim.y;
            packs[k] = Pack<T>::load(x + at * e.stride, 1, at < end ? left : 0, padding);
        }
#pragma unroll
        for (int i = 0; i < N; i++) {
            Wide<T> values[AHEAD] = {packs[0][i], packs[1][i], packs[2][i], packs[3][i]};
            folds.at[i].merge(Fold::template of<AHEAD>(values));
        }
    }
    folds = across_column(folds);
    i64 outer = slab / e.parts, place = outer * strips + blockIdx.x % strips;
    if (e.parts > 1 && !meet(meeting, place, part, e.parts, empty, folds)) return;
    if (threadIdx.y > 0) return;
    auto results = Pack<Out, N>::rounding([&](int i) { return folds.at[i].result(); });
    results.store(out + outer * e.inner + inner, 1, left);
}

struct Squared {
    const f32* x;
    i64 count;
    // One for each block.
    f64* sums;
};

// A block takes SPAN elements of one of many arrays.
template <int SPAN> KERNEL sum_squares(const __grid_constant__ Table<Squared> table) {
    i64 block;
    const Squared& job = table.find(block);
    i64 end = minimum(job.count, (block + 1) * SPAN);
    auto fold = fold_line<WideSumOfSquares<f32>>(job.x, 1, block * SPAN, end);
    if (threadIdx.x == 0) job.sums[block] = fold.result();
}
