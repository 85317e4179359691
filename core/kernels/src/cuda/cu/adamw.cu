// AdamW. A thread takes one pack.

struct Update {
    // `launch/adamw.rs` derives these from the hyperparameters.
    struct {
        f32 beta1, gain1, log_beta1, beta2, gain2, log_beta2, decay, lr, eps;
    } factors;
    i64 count;
    const f32 *grads, *grad_scale;
    const i64* step;
    f32 *parameters, *firsts, *seconds;
};

KERNEL adamw(const __grid_constant__ Table<Update> table) {
    i64 block;
    const Update update = table.find(block);
    const auto k = update.factors;
    using Floats = Pack<f32>;
    i64 at = (block * THREADS + threadIdx.x) * PACK<f32>, left = update.count - at;
    if (left <= 0) return;
    Floats grad = Floats::load(update.grads + at, 1, left);
    Floats old = Floats::load(update.parameters + at, 1, left);
    Floats first = Floats::load(update.firsts + at, 1, left);
    Floats second = Floats::load(update.seconds + at, 1, left);
    f32 scale = *update.grad_scale;
    if (scale != scale) return;
    // 1 - beta^step, which would cancel in f32.
    f32 step_size = k.lr / -expm1((f32)*update.step * k.log_beta1);
    f32 root_correction = rsqrt(-expm1((f32)*update.step * k.log_beta2));
    grad = Floats::of([&](int i) { return grad[i] * scale; });
    first = Floats::of([&](int i) { return k.beta1 * first[i] + k.gain1 * grad[i]; });
    second = Floats::of([&](int i) { return k.beta2 * second[i] + k.gain2 * grad[i] * grad[i]; });
    first.store(update.firsts + at, 1, left);
    second.store(update.seconds + at, 1, left);
    Floats::of([&](int i) {
        return old[i] * k.decay -
               step_size * first[i] / (sqrt(second[i]) * root_correction + k.eps);
    }).store(update.parameters + at, 1, left);
}
