// Every elementwise kernel: a formula that `launch/map.rs` generates, over strided operands.
// A thread computes one pack of neighbours along the innermost dimension.

constexpr int MAX_DIMS = 5;

// Dimensions are listed from the innermost. The results are the first operands.
template <int OPERANDS> struct Walk {
    i64 packs, ndim, sizes[MAX_DIMS];
    struct {
        i64 address, strides[MAX_DIMS];
    } operands[OPERANDS];
};

// What a formula may use besides its inputs.
struct Constants {
    Faults faults;
    u64 key, integer;
    f64 real;
};

// A thread's place in one operand.
struct Place {
    i64 address, offset, stride;
};

// An input that is read from memory.
template <int OPERAND, class T> struct Stored {
    template <int N> static Pack<T, N> read(const Place* places, i64 left) {
        Place place = places[OPERAND];
        const T* from = (const T*)place.address + place.offset;
        T padding = T();
        // Padding repeats a real element, so that it raises no fault of its own.
        if (place.stride == 0 || left < N) padding = *from;
        if (place.stride == 0) return Pack<T, N>::of([&](int) { return padding; });
        return Pack<T, N>::load(from, place.stride, left, padding);
    }
};

// An input whose value is its own place: a counter from `address` on.
template <int OPERAND> struct Counted {
    u64 first, stride;

    template <int N> static Counted read(const Place* places, i64) {
        Place place = places[OPERAND];
        return {(u64)place.address + place.offset, (u64)place.stride};
    }
    i64 operator[](int i) const { return first + i * stride; }
};

template <class Formula, int N, class Out, class... Packs>
Pack<Out, N> evaluate(const Constants& constants, Packs... inputs) {
    Philox random = {constants.key};
    return Pack<Out, N>::rounding(
        [&](int i) { return Formula::at(constants, random, inputs[i]...); });
}

// Finds this thread's place in each operand, and returns how many elements its line has from there
// on. That is zero for a thread past the end.
template <int N, int OPERANDS> i64 locate(const Walk<OPERANDS>& walk, Place (&places)[OPERANDS]) {
    u64 rest = thread_in_grid();
    if (rest >= walk.packs) return 0;
    i64 left = 0;
#pragma unroll
    for (int dim = 0; dim < MAX_DIMS; dim++) {
        bool outermost = dim + 1 == walk.ndim;
        u64 size = dim == 0 ? (u64)(walk.sizes[0] + N - 1) / N : walk.sizes[dim];
        u64 outer = outermost ? 0 : rest / size;
        i64 index = (rest - outer * size) * (dim == 0 ? N : 1);
        if (dim == 0) left = walk.sizes[0] - index;
#pragma unroll
        for (int i = 0; i < OPERANDS; i++) {
            if (dim == 0) places[i] = {walk.operands[i].address, 0, walk.operands[i].strides[0]};
            places[i].offset += index * walk.operands[i].strides[dim];
        }
        if (outermost) break;
        rest = outer;
    }
    return left;
}

template <class T, int N> void write(Place place, i64 left, Pack<T, N> pack) {
    pack.store((T*)place.address + place.offset, place.stride, left);
}

template <class Formula, int N, class Out, class... Inputs>
KERNEL map(const __grid_constant__ Walk<1 + sizeof...(Inputs)> walk, Constants constants) {
    Place places[1 + sizeof...(Inputs)];
    i64 left = locate<N>(walk, places);
    if (left == 0) return;
    write(places[0], left,
          evaluate<Formula, N, Out>(constants, Inputs::template read<N>(places, left)...));
}

// Functions for formulas. T is the dtype of the data, which sets the precision needed.

template <class A> A negate(A x) {
    if constexpr (is_float<A>) return -x;
    else return subtract<A>(0, x);
}
template <class A> A absolute(A x) {
    if constexpr (is_float<A>) return fabs(x);
    else return x > 0 ? x : negate(x);
}
template <class A> A sign(A x) { return (A)(x > 0 ? 1 : x == 0 || x != x ? 0 : -1); }
template <class A> A signed_zero(A x) {
    if constexpr (same<A, f64>) return bit_cast<f64>(bit_cast<u64>(x) >> 63 << 63);
    else return bit_cast<f32>(bit_cast<u32>(x) >> 31 << 31);
}
template <class A> A round_down(A x) {
    if constexpr (is_float<A>) return floor(x);
    else return x;
}

template <class T> Wide<T> sigmoid(Wide<T> x) {
    if constexpr (is_half<T>) return __fdividef(1, 1 + __expf(-x));
    else return 1 / (1 + exp(-x));
}

template <class T, class A> A silu_slope(A x) {
    A gate = sigmoid<T>(x);
    return (x * (1 - gate) + 1) * gate;
}

// (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative u.
constexpr f64 GELU_LINEAR = 2 * 0.7978845608028654, GELU_CUBIC = GELU_LINEAR * 0.044715;

template <class T, class A> A gelu_gate(A x) {
    return sigmoid<T>(x * ((A)GELU_LINEAR + (A)GELU_CUBIC * x * x));
}
template <class T, class A> A gelu_slope(A x) {
    A gate = gelu_gate<T>(x), bend = gate * (1 - gate);
    // Far from zero, the cube could overflow.
    return bend == 0 ? gate : gate + bend * x * ((A)GELU_LINEAR + (A)(3 * GELU_CUBIC) * x * x);
}

// 1 + erf would cancel for negative x.
template <class A> A normal_cdf(A x) { return erfc(x * (A)-0.7071067811865476) / 2; }
template <class A> A gelu_exact_slope(A x) {
    return normal_cdf(x) + x * (exp(x * x / -2) * (A)0.3989422804014327);
}

// Division as in Python.
template <class A> struct Division {
    A quotient, remainder;
};

template <class A> Division<A> divide(A x, A y, Faults faults) {
    if (y == 0) {
        faults.raise(0);
        return {0, 0};
    }
    // The lowest integer divided by -1 overflows.
    if ((i64)y == -1) return {negate(x), 0};
    A quotient = x / y, remainder = x % y;
    if (remainder == 0 || (remainder > 0) == (y > 0)) return {quotient, remainder};
    return {(A)(quotient - 1), (A)(remainder + y)};
}
