// Layer and RMS norm. Each row of a block takes one row of data, in packs that are dealt out to
// its threads in turn.

struct NormShape {
    i64 rows, width, centered;
    f64 eps;
};

// A row's mean, as one of its elements and the mean of the differences from that. Far from zero,
// the rounding of one number would pass for a deviation.
struct Mean {
    f32 pivot, rest;

    f32 deviation(f32 x) const { return x - pivot - rest; }
};

// One thread's packs of one row. It keeps HELD of them in registers, so memory is read once. HELD
// is 0 for rows too wide for that, which each pass reads again. WHOLE says that every pack is full
// and aligned, which spares all checks. Elements past the width read as zero.
template <class T, int HELD, bool WHOLE, int LANES = PACK<T>> struct Row {
    using Element = T;
    // The same columns in another type.
    template <class U> using Of = Row<U, HELD, WHOLE, LANES>;
    static constexpr int N = LANES, SLOTS = HELD + (HELD == 0);
    static constexpr bool IS_HELD = HELD > 0;
    const T* start;
    i64 width;
    Pack<T, N> held[SLOTS];

    // A row past the end reads the last, so that its threads can take part in sums.
    Row(const T* rows, i64 row, NormShape shape)
        : start(rows + minimum(row, shape.rows - 1) * shape.width), width(shape.width) {
#pragma unroll
        for (int turn = 0; turn < HELD; turn++) held[turn] = read(start, turn);
    }

    static i64 column(int turn) { return ((i64)turn * blockDim.x + threadIdx.x) * N; }
    static int slot(int turn) { return IS_HELD ? turn : 0; }
    int left(int turn) const {
        return WHOLE ? N : maximum<i64>(0, minimum<i64>(width - column(turn), N));
    }
    Pack<T, N> operator[](int turn) const { return IS_HELD ? held[slot(turn)] : read(start, turn); }

    template <class U> Pack<U, N> read(const U* row, int turn) const {
        if constexpr (WHOLE) return *(const Pack<U, N>*)(row + column(turn));
        else return Pack<U, N>::load(row + column(turn), 1, left(turn));
    }
    template <class U> void write(U* row, int turn, Pack<U, N> pack) const {
        if constexpr (WHOLE) pack.store_whole(row + column(turn));
        else pack.store(row + column(turn), 1, left(turn));
    }

    template <class F> void for_turns(F visit) const {
        if constexpr (IS_HELD) {
#pragma unroll
            for (int turn = 0; turn < HELD; turn++) visit(turn);
        } else {
            for (int turn = 0; column(turn) < width; turn++) visit(turn);
        }
    }

    // Calls `visit(turn, i, element - mean)` for each element, with zero past the width.
    template <class F> void for_deviations(Mean mean, F visit) const {
        for_turns([&](int turn) {
            Pack<T> pack = (*this)[turn];
#pragma unroll
            for (int i = 0; i < N; i++)
                visit(turn, i, i < left(turn) ? mean.deviation(pack[i]) : 0);
        });
    }

    // `share` is one over the width.
    Mean mean(f32 share) const {
        f32 pivot = widen(*start);
        Total<f32> total = {};
        for_deviations({pivot, 0}, [&](int, int, f32 difference) { total.value += difference; });
        return {pivot, across_row(total).value * share};
    }
};

// What is added to the input, if `branch` is not null. With a threshold, the branch has dropout, whose
// positions are those of [rows / positions, positions, width].
template <class T> struct Residual {
    const T* branch;
    T* sum;
    u64 key, threshold, origin, positions, strides[2];
    f64 scale;

    // Writes one row of the sum. Both the dropped branch and the sum are rounded to T.
    template <class R> void add(const R& x, i64 row) const {
        Philox random = {key};
        u64 first = origin + row / positions * strides[0] + row % positions * strides[1];
        x.for_turns([&](int turn) {
            Pack<T> own = x[turn], terms = x.read(branch + row * x.width, turn);
            if (threshold > 0) {
                terms = Pack<T>::rounding([&](int i) {
                    bool is_kept = random.word(first + R::column(turn) + i) >= threshold;
                    return is_kept ? terms[i] * (f32)scale : 0;
                });
            }
            auto sums = Pack<T>::rounding([&](int i) { return add_unfused(own[i], terms[i]); });
            x.write(sum + row * x.width, turn, sums);
        });
    }
};

template <class R, class W, class T = typename R::Element>
KERNEL norm(NormShape shape, const T* xs, Residual<T> residual, const W* weight, const W* bias,
            T* out) {
    i64 row = (i64)blockIdx.x * blockDim.y + threadIdx.y;
    if (residual.branch) {
        if (row < shape.rows) residual.add(R(xs, row, shape), row);
        // The row is read back from the cache.
        __syncthreads();
        xs = residual.sum;
    }
    R x(xs, row, shape);
    f32 share = 1.0f / shape.width;
    Mean mean = shape.centered ? x.mean(share) : Mean();
    Total<f32> squares = {};
    x.for_deviations(mean,
                     [&](int, int, f32 deviation) { squares.value += deviation * deviation; });
    f32 scale = rsqrt(across_row(squares).value * share + (f32)shape.eps);
    if (row >= shape.rows) return;
    x.for_turns([&](int turn) {
        Pack<T> pack = x[turn];
        Pack<W, R::N> w = x.read(weight, turn), b = bias ? x.read(bias, turn) : Pack<W, R::N>();
        // Adding +0 would turn -0 into it.
        auto y = [&](int i) {
            return mean.deviation(pack[i]) * scale * w[i] + (bias ? b[i] : -0.0f);
        };
        x.write(out + row * shape.width, turn, Pack<T>::rounding(y));
    });
}

// Blocks take rows in turn, and each writes its sums for the weight and the bias to its own row of
// `partial`, which is [2, blocks, width]. If nothing is held, a block has one row of threads. Any
// `addend` is added to `dx`.
template <class R, class W, class T = typename R::Element>
KERNEL norm_grad(NormShape shape, const T* xs, const W* weight, const T* dys, const T* addend,
                 T* dx, f32* partial) {
    using Sums = Several<Total<f32>, R::N>;
    using Floats = Pack<f32, R::N>;
    typename R::template Of<W> w(weight, 0, shape);
    auto save = [&](int which, int turn, const Sums& sums, bool adding) {
        f32* to = partial + (which * gridDim.x + blockIdx.x) * shape.width;
        Floats before = adding ? Floats::load(to + R::column(turn), 1, w.left(turn)) : Floats();
        w.write(to, turn, Floats::of([&](int i) { return before[i] + sums.at[i].value; }));
    };
    Sums dweight[R::SLOTS] = {}, dbias[R::SLOTS] = {};
    f32 share = 1.0f / shape.width;
    i64 row = (i64)blockIdx.x * blockDim.y + threadIdx.y, step = gridDim.x * blockDim.y;
    R next_x(xs, row, shape), next_dy(dys, row, shape);

    for (; row - threadIdx.y < shape.rows; row += step) {
        R x = next_x, dy = next_dy;
        // The next row loads while this one is summed.
        next_x = R(xs, row + step, shape), next_dy = R(dys, row + step, shape);
        Mean mean = shape.centered ? x.mean(share) : Mean();
        Several<Total<f32>, 3> sums = {};
        x.for_deviations(mean, [&](int turn, int i, f32 deviation) {
            f32 slope = dy[turn][i] * w[turn][i];
            sums.at[0].value += deviation * deviation;
            sums.at[1].value += slope;
            sums.at[2].value += slope * deviation;
        });
        sums = across_row(sums);
        if (row >= shape.rows) continue;
        f32 scale = rsqrt(sums.at[0].value * share + (f32)shape.eps);
        f32 mean_slope = shape.centered ? sums.at[1].value * share : 0;
        f32 projection = sums.at[2].value * share * scale;

        x.for_turns([&](int turn) {
            Pack<T> pack = x[turn], upstream = dy[turn];
            Pack<W, R::N> gains = w[turn];
            Pack<T> slopes = Pack<T>::rounding([&](int i) {
                f32 normed = mean.deviation(pack[i]) * scale;
                dweight[R::slot(turn)].at[i].value += upstream[i] * normed;
                dbias[R::slot(turn)].at[i].value += upstream[i];
                return scale * (upstream[i] * gains[i] - mean_slope - normed * projection);
            });
            if (addend) {
                Pack<T> terms = x.read(addend + row * shape.width, turn);
                slopes = Pack<T>::rounding([&](int i) { return add_unfused(slopes[i], terms[i]); });
            }
            x.write(dx + row * shape.width, turn, slopes);
            if constexpr (!R::IS_HELD) {
                save(0, turn, dweight[0], row >= step);
                save(1, turn, dbias[0], row >= step);
                dweight[0] = dbias[0] = {};
            }
        });
    }
    if constexpr (R::IS_HELD) {
        w.for_turns([&](int turn) {
            Sums of_weight = across_column(dweight[turn]), of_bias = across_column(dbias[turn]);
            if (threadIdx.y > 0) return;
            save(0, turn, of_weight, false);
            save(1, turn, of_bias, false);
        });
    }
}
