// The gradient of cross-entropy, and AdamW. A thread takes one pack.

struct Logits {
    i64 rows, classes, row_stride, first_class;
};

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

// `launch/fused.rs` derives these from the hyperparameters.
struct AdamWFactors {
    f32 beta1, gain1, log_beta1, beta2, gain2, log_beta2, decay, lr, eps;
};

KERNEL adamw(AdamWFactors k, i64 count, const f32* grads, const f32* grad_scale, const i64* step,
             f32* parameters, f32* firsts, f32* seconds) {
    using Floats = Pack<f32>;
    i64 at = thread_in_grid() * PACK<f32>, left = count - at;
    if (left <= 0) return;
    Floats grad = Floats::load(grads + at, 1, left), old = Floats::load(parameters + at, 1, left);
    Floats first = Floats::load(firsts + at, 1, left), second = Floats::load(seconds + at, 1, left);
    f32 scale = *grad_scale;
    if (scale != scale) return;
    // 1 - beta^step, which would cancel in f32.
    f32 step_size = k.lr / -expm1((f32)*step * k.log_beta1);
    f32 root_correction = rsqrt(-expm1((f32)*step * k.log_beta2));
    grad = Floats::of([&](int i) { return grad[i] * scale; });
    first = Floats::of([&](int i) { return k.beta1 * first[i] + k.gain1 * grad[i]; });
    second = Floats::of([&](int i) { return k.beta2 * second[i] + k.gain2 * grad[i] * grad[i]; });
    first.store(firsts + at, 1, left);
    second.store(seconds + at, 1, left);
    Floats::of([&](int i) {
        return old[i] * k.decay -
               step_size * first[i] / (sqrt(second[i]) * root_correction + k.eps);
    }).store(parameters + at, 1, left);
}
