// Types, conversions, wide memory accesses and sums across threads. Precedes every other file.
// Functions without an annotation run on the device.

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i32 = int;
using i64 = long long;
using f32 = float;
using f64 = double;
struct f16 {
    u16 bits;
};
struct bf16 {
    u16 bits;
};

// The most threads in a block. Its rows (along x) are whole warps or a power of two wide, and
// their number is a power of two.
constexpr int THREADS = 256;
constexpr int WARP = 32;
#define KERNEL __global__ __launch_bounds__(THREADS) void

#ifdef __CUDACC_RTC__
inline f32 f16_to_f32(u16 bits) {
    f32 x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
}
inline u16 f32_to_f16(f32 x) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
}
inline u16 f32_to_bf16(f32 x) {
    u16 bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
}
// The compiler splits some plain 16-byte stores into four.
inline void store_four(u32* to, const u32* words) {
    asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(words[0]), "r"(words[1]),
                 "r"(words[2]), "r"(words[3])
                 : "memory");
}
#endif

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;
template <class T> constexpr bool is_half = same<T, f16> || same<T, bf16>;
template <class T> constexpr bool is_float = is_half<T> || same<T, f32> || same<T, f64>;

template <class To, class From> To bit_cast(From from) {
    union {
        From from;
        To to;
    } both = {from};
    return both.to;
}

template <class T> T widen(T x) { return x; }
inline f32 widen(f16 x) { return f16_to_f32(x.bits); }
inline f32 widen(bf16 x) { return __uint_as_float((u32)x.bits << 16); }
// The type in which arithmetic on T is done.
template <class T> using Wide = decltype(widen(T()));

template <class A> A highest() {
    if constexpr (is_float<A>) return __uint_as_float(0x7f800000);
    else if constexpr (same<A, i64>) return 0x7fffffffffffffff;
    else if constexpr (same<A, i32>) return 0x7fffffff;
    else return (A)255;
}
template <class A> A lowest() {
    if constexpr (is_float<A>) return -highest<A>();
    else if constexpr (same<A, i64> || same<A, i32>) return -highest<A>() - 1;
    else return 0;
}

// Converts as Rust's `as` does.
template <class To, class From> To convert(From from) {
    auto x = widen(from);
    if constexpr (same<To, f16>) return {f32_to_f16((f32)x)};
    else if constexpr (same<To, bf16>) return {f32_to_bf16((f32)x)};
    else if constexpr (is_float<From> && !is_float<To> && !same<To, bool>) {
        if (x != x) return 0;
        return x <= lowest<To>() ? lowest<To>() : x >= highest<To>() ? highest<To>() : (To)x;
    } else return (To)x;
}

// Signed overflow is undefined, so integers are computed unsigned, which wraps.
template <class A> A wrapping(A x) { return x; }
inline u32 wrapping(i32 x) { return x; }
inline u64 wrapping(i64 x) { return x; }
template <class A> A add(A x, A y) { return wrapping(x) + wrapping(y); }
template <class A> A subtract(A x, A y) { return wrapping(x) - wrapping(y); }
template <class A> A multiply(A x, A y) { return wrapping(x) * wrapping(y); }
// A product that feeds these is rounded first, as that of a kernel of its own would be.
inline f32 add_unfused(f32 x, f32 y) { return __fadd_rn(x, y); }
inline f64 add_unfused(f64 x, f64 y) { return __dadd_rn(x, y); }
// NaN wins, and x wins a tie.
template <class A> A maximum(A x, A y) { return x >= y || x != x ? x : y; }
template <class A> A minimum(A x, A y) { return x <= y || x != x ? x : y; }

// The hardware's approximation is far more precise than a 16-bit T.
template <class T> Wide<T> exp_for(Wide<T> x) {
    if constexpr (is_half<T>) return __expf(x);
    else return exp(x);
}

inline i64 ceil_div(i64 x, i64 y) { return (x + y - 1) / y; }
inline i64 thread_in_grid() { return (i64)blockIdx.x * THREADS + threadIdx.x; }

// Where kernels record the first value that they could not use.
struct Faults {
    struct Record {
        u32 taken, tag;
        i64 value;
    }* record;
    u64 tag;

    void raise(i64 value) const {
        if (atomicCAS(&record->taken, 0u, 1u) != 0) return;
        record->tag = tag;
        record->value = value;
    }
};

// The elements that a thread takes at a time: 16 bytes of the common types.
template <class T> constexpr int PACK = sizeof(T) <= 2 ? 8 : 4;

// Neighbouring elements, kept as words so that nothing waits for a load until `[]` needs it.
template <class T, int N = PACK<T>> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
    u32 words[sizeof(T) * N / 4];

    Wide<T> operator[](int i) const {
        if constexpr (sizeof(T) == 8)
            return bit_cast<T>((u64)words[2 * i + 1] << 32 | words[2 * i]);
        else if constexpr (sizeof(T) == 4) return bit_cast<T>(words[i]);
        else return widen(narrow_element(i));
    }

    // Calls `element(i)` for each i, which returns a T.
    template <class F> static Pack of(F element) {
        Pack pack = {};
#pragma unroll
        for (int i = 0; i < N; i++) {
            T x = element(i);
            if constexpr (sizeof(T) == 8) {
                pack.words[2 * i] = bit_cast<u64>(x);
                pack.words[2 * i + 1] = bit_cast<u64>(x) >> 32;
            } else if constexpr (sizeof(T) == 4) pack.words[i] = bit_cast<u32>(x);
            else if constexpr (sizeof(T) == 2)
                pack.words[i / 2] |= (u32)bit_cast<u16>(x) << i % 2 * 16;
            else pack.words[i / 4] |= (u32)x << i % 4 * 8;
        }
        return pack;
    }

    // Converts what `value(i)` returns.
    template <class F> static Pack rounding(F value) {
        return of([&](int i) { return convert<T>(value(i)); });
    }

    // Reads up to N of the `left` elements at `from`, and pads them with `padding`.
    static Pack load(const T* from, i64 stride, i64 left, T padding = T()) {
        if (is_one_access(from, stride, left)) return *(const Pack*)from;
        return of([&](int i) { return i < left ? from[i * stride] : padding; });
    }

    // Writes up to N of the `left` elements at `to`.
    void store(T* to, i64 stride, i64 left) const {
        if (is_one_access(to, stride, left)) return store_whole(to);
#pragma unroll
        for (int i = 0; i < N; i++) {
            if (i >= left) break;
            if constexpr (sizeof(T) <= 2) to[i * stride] = narrow_element(i);
            else to[i * stride] = (*this)[i];
        }
    }

    void store_whole(T* to) const {
        if constexpr (sizeof(Pack) < 16) *(Pack*)to = *this;
#pragma unroll
        for (int i = 0; i < sizeof(Pack) / 16; i++) store_four((u32*)to + 4 * i, words + 4 * i);
    }

    static bool is_one_access(const T* at, i64 stride, i64 left) {
        return stride == 1 && left >= N && (u64)at % alignof(Pack) == 0;
    }

    T narrow_element(int i) const {
        if constexpr (sizeof(T) == 2) return bit_cast<T>((u16)(words[i / 2] >> i % 2 * 16));
        else return (T)(u8)(words[i / 4] >> i % 4 * 8);
    }
};

// Values that are merged one by one.
template <class S, int N> struct Several {
    S at[N];

    void merge(const Several& other) {
#pragma unroll
        for (int i = 0; i < N; i++) at[i].merge(other.at[i]);
    }
};

template <class A> struct Total {
    A value;

    void merge(Total other) { value = add(value, other.value); }
};

// The value of the lane whose number differs by `mask`. The whole warp must call this.
template <class S> S shuffle_xor(S mine, int mask) {
    union {
        u32 words[(sizeof(S) + 3) / 4];
        S value;
    } both = {};
    both.value = mine;
#pragma unroll
    for (u32& word : both.words) word = __shfl_xor_sync(0xffffffff, word, mask);
    return both.value;
}

// Merges the values of the threads with one threadIdx.y, and gives each the result.
// The whole block must call this.
template <class S> S across_row(S mine) {
#pragma unroll
    for (int mask = 1; mask < WARP; mask *= 2) {
        if (mask < blockDim.x) mine.merge(shuffle_xor(mine, mask));
    }
    if (blockDim.x <= WARP) return mine;
    __shared__ S of_warp[THREADS / WARP];
    int warps = blockDim.x / WARP, first = threadIdx.y * warps;
    __syncthreads();
    if (threadIdx.x % WARP == 0) of_warp[first + threadIdx.x / WARP] = mine;
    __syncthreads();
    mine = of_warp[first];
#pragma unroll 1
    for (int warp = 1; warp < warps; warp++) mine.merge(of_warp[first + warp]);
    return mine;
}

// Merges the values of the threads with one threadIdx.x. The result is in the one whose
// threadIdx.y is 0. The whole block must call this.
template <class S> S across_column(S mine) {
    __shared__ S upper_half[THREADS / 2];
    for (int half = blockDim.y / 2; half > 0; half /= 2) {
        int slot = threadIdx.y % half * blockDim.x + threadIdx.x;
        __syncthreads();
        if (threadIdx.y / half == 1) upper_half[slot] = mine;
        __syncthreads();
        if (threadIdx.y < half) mine.merge(upper_half[slot]);
    }
    return mine;
}
