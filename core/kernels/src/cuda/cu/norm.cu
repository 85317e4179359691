// Layer and RMS norm. Each row of a block takes one row of data, in packs that are dealt out to
// its threads in turn. A thread holds its HELD packs in registers, so memory is read once.
// HELD is 0 for rows too wide for that, which each pass reads again.

struct NormShape {
    i64 rows, width, centered;
    f64 eps;
};

template <class T> i64 column_of(int turn) { return ((i64)turn * blockDim.x + threadIdx.x) * PACK<T>; }

// Calls `visit(turn, column)` for each of this thread's packs.
template <class T, int HELD, class F> void for_packs(i64 width, F visit) {
    if constexpr (HELD == 0) {
        for (int turn = 0; column_of<T>(turn) < width; turn++) visit(turn, column_of<T>(turn));
    } else {
#pragma unroll
        for (int turn = 0; turn < HELD; turn++) visit(turn, column_of<T>(turn));
    }
}

// This thread's packs of one row. Elements past the width read as zero.
template <class T, int HELD> struct Row {
    const T* start;
    i64 width;
    Pack<T> held[HELD + (HELD == 0)];

    Row(const T* start, i64 width) : start(start), width(width) {
#pragma unroll
        for (int turn = 0; turn < HELD; turn++) held[turn] = read(turn);
    }
    Pack<T> operator[](int turn) const { return HELD == 0 ? read(turn) : held[HELD == 0 ? 0 : turn]; }
    Pack<T> read(int turn) const { return Pack<T>::load(start + column_of<T>(turn), 1, width - column_of<T>(turn)); }

    // Calls `visit(turn, i, element - mean)` for each element, with zero past the width.
    template <class F> void for_deviations(f32 mean, F visit) const {
        for_packs<T, HELD>(width, [&](int turn, i64 column) {
            Pack<T> pack = (*this)[turn];
            int left = maximum<i64>(0, minimum<i64>(width - column, PACK<T>));
#pragma unroll
            for (int i = 0; i < PACK<T>; i++) visit(turn, i, i < left ? pack[i] - mean : 0);
        });
    }

    f32 mean(NormShape shape) const {
        if (!shape.centered) return 0;
        Total<f32> sum = {};
        for_packs<T, HELD>(width, [&](int turn, i64) {
            Pack<T> pack = (*this)[turn];
#pragma unroll
            for (int i = 0; i < PACK<T>; i++) sum.value += pack[i];
        });
        return across_row(sum).value / shape.width;
    }
};

template <class T, int HELD>
KERNEL norm(NormShape shape, const T* xs, const T* weight, const T* bias, T* out) {
    i64 row = (i64)blockIdx.x * blockDim.y + threadIdx.y, width = row < shape.rows ? shape.width : 0;
    Row<T, HELD> x(xs + row * width, width);
    f32 mean = x.mean(shape);
    Total<f32> squares = {};
    x.for_deviations(mean, [&](int, int, f32 deviation) { squares.value += deviation * deviation; });
    f32 scale = rsqrt(across_row(squares).value / shape.width + (f32)shape.eps);
    for_packs<T, HELD>(width, [&](int turn, i64 column) {
        i64 left = width - column;
        Pack<T> pack = x[turn], w = Pack<T>::load(weight + column, 1, left), b = {};
        if (bias) b = Pack<T>::load(bias + column, 1, left);
        auto y = Pack<T>::rounding([&](int i) { return (pack[i] - mean) * scale * w[i] + b[i]; });
        y.store(out + row * width + column, 1, left);
    });
}

// Blocks take rows in turn, and each writes its sums for the weight and the bias to its own row of
// `partial`, which is [2, blocks, width]. If HELD is 0, a block has one row of threads.
template <class T, int HELD>
KERNEL norm_grad(NormShape shape, const T* xs, const T* weight, const T* dys, T* dx, f32* partial) {
    constexpr int N = PACK<T>;
    using Sums = Several<Total<f32>, N>;
    f32* partials[] = {partial + blockIdx.x * shape.width, partial + (gridDim.x + blockIdx.x) * shape.width};
    auto save = [&](int which, i64 column, const Sums& sums, i64 saved) {
        f32* to = partials[which] + column;
        auto before = Pack<f32, N>::load(to, 1, saved);
        Pack<f32, N>::of([&](int i) { return before[i] + sums.at[i].value; }).store(to, 1, shape.width - column);
    };
    Sums dweight[HELD + (HELD == 0)] = {}, dbias[HELD + (HELD == 0)] = {};
    auto fetch = [&](const T* rows, i64 row) {
        return Row<T, HELD>(rows + row * shape.width, row < shape.rows ? shape.width : 0);
    };
    i64 first = (i64)blockIdx.x * blockDim.y, step = gridDim.x * blockDim.y;
    auto w = fetch(weight, 0), next_x = fetch(xs, first + threadIdx.y), next_dy = fetch(dys, first + threadIdx.y);

    for (; first < shape.rows; first += step) {
        auto x = next_x, dy = next_dy;
        i64 row = first + threadIdx.y, width = x.width;
        // The next row loads while this one is summed.
        next_x = fetch(xs, row + step), next_dy = fetch(dys, row + step);
        f32 mean = x.mean(shape);
        Several<Total<f32>, 3> sums = {};
        x.for_deviations(mean, [&](int turn, int i, f32 deviation) {
            f32 slope = dy[turn][i] * w[turn][i];
            sums.at[0].value += deviation * deviation;
            sums.at[1].value += slope;
            sums.at[2].value += slope * deviation;
        });
        sums = across_row(sums);
        if (width == 0) continue;
        f32 share = 1.0f / width, scale = rsqrt(sums.at[0].value * share + (f32)shape.eps);
        f32 mean_slope = shape.centered ? sums.at[1].value * share : 0;
        f32 projection = sums.at[2].value * share * scale;

        for_packs<T, HELD>(width, [&](int turn, i64 column) {
            Pack<T> pack = x[turn], upstream = dy[turn], gains = w[turn];
            int slot = HELD == 0 ? 0 : turn;
            Pack<T>::rounding([&](int i) {
                f32 normed = (pack[i] - mean) * scale;
                dweight[slot].at[i].value += upstream[i] * normed;
                dbias[slot].at[i].value += upstream[i];
                return scale * (upstream[i] * gains[i] - mean_slope - normed * projection);
            }).store(dx + row * width + column, 1, width - column);
            if constexpr (HELD == 0) {
                i64 saved = row == blockIdx.x ? 0 : width - column;
                save(0, column, dweight[0], saved);
                save(1, column, dbias[0], saved);
                dweight[0] = dbias[0] = {};
            }
        });
    }
#pragma unroll
    for (int turn = 0; turn < HELD; turn++) {
        Sums of_weight = across_column(dweight[turn]), of_bias = across_column(dbias[turn]);
        if (threadIdx.y > 0) continue;
        save(0, column_of<T>(turn), of_weight, 0);
        save(1, column_of<T>(turn), of_bias, 0);
    }
}
