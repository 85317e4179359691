// Cross-entropy and its gradient.

struct Logits {
    i64 rows, classes, row_stride, first_class;
};

struct Labels {
    i64 classes, ignored;
    Faults faults;
};

// A thread takes one row, whose elements are `stride` apart.
template <class T>
KERNEL cross_entropies(Logits shape, i64 stride, Labels valid, const T* logits, const i64* labels,
                       const Wide<T>* normalizers, Wide<T>* out) {
    i64 row = thread_in_grid();
    if (row >= shape.rows) return;
    i64 label = labels[row];
    if (label != valid.ignored && (u64)label >= valid.classes) valid.faults.raise(label);
    u64 column = (u64)label - shape.first_class;
    out[row] = 0;
    if (column >= shape.classes) return;
    Wide<T> picked = widen(logits[row * shape.row_stride + column * stride]);
    out[row] = normalizers[2 * row] - picked + normalizers[2 * row + 1];
}

// A thread takes one pack.
template <class T>
KERNEL cross_entropy_grad(Logits shape, const T* logits, const i64* labels, const f32* normalizers,
                          const f32* scales, T* out) {
    u64 packs = ceil_div(shape.classes, PACK<T>);
    i64 row = thread_in_grid() / packs, column = (thread_in_grid() - row * packs) * PACK<T>;
    if (row >= shape.rows) return;
    i64 at = row * shape.row_stride + column, left = shape.classes - column;
    auto pack = Pack<T>::load(logits + at, 1, left);
    f32 most = normalizers[2 * row], log_sum = normalizers[2 * row + 1], scale = scales[row];
    int labelled = minimum<u64>((u64)labels[row] - shape.first_class - column, PACK<T>);
    auto grad = [&](int i) {
        return (exp_for<T>(pack[i] - most - log_sum) - (i == labelled)) * scale;
    };
    Pack<T>::rounding(grad).store(out + at, 1, left);
}
