// What CUDA C++ has built in, for g++. Precedes the source of every kernel.

#define __global__
#define __launch_bounds__(...)
// A host thread runs one block at a time.
#define __shared__ static thread_local

namespace emulator {

struct Dim3 {
    unsigned x, y, z;
};
enum Reason : unsigned { BARRIER, SHUFFLE };

// As in `grid.rs`.
struct Thread {
    Dim3 index, block, block_size, grid_size;
    unsigned (*suspend)(Thread*, Reason, unsigned value, unsigned mask);
};

static thread_local Thread* running;

inline unsigned suspend(Reason reason, unsigned value, unsigned mask) {
    Thread* self = running;
    value = self->suspend(self, reason, value, mask);
    running = self;
    return value;
}

template <class... Parameters> void call(void (*kernel)(Parameters...), void** values) {
    struct Call {
        Call(void (*kernel)(Parameters...), Parameters... arguments) { kernel(arguments...); }
    };
    // Braces evaluate their elements in order.
    Call{kernel, *(Parameters*)*values++...};
}

}  // namespace emulator

#define threadIdx emulator::running->index
#define blockIdx emulator::running->block
#define blockDim emulator::running->block_size
#define gridDim emulator::running->grid_size

inline void __syncthreads() { emulator::suspend(emulator::BARRIER, 0, 0); }

inline unsigned __shfl_xor_sync(unsigned lanes, unsigned value, int mask) {
    if (lanes != ~0u) __builtin_trap();
    return emulator::suspend(emulator::SHUFFLE, value, mask);
}

// Threads switch only when they suspend, so every operation is atomic.
template <class T> T atomicAdd(T* at, T x) {
    T old = *at;
    *at += x;
    return old;
}
template <class T> T atomicCAS(T* at, T expected, T x) {
    T old = *at;
    if (old == expected) *at = x;
    return old;
}

#define UNARY(name)                                               \
    inline float name(float x) { return __builtin_##name##f(x); } \
    inline double name(double x) { return __builtin_##name(x); }
#define BINARY(name)                                                          \
    inline float name(float x, float y) { return __builtin_##name##f(x, y); } \
    inline double name(double x, double y) { return __builtin_##name(x, y); }
UNARY(exp)
UNARY(expm1)
UNARY(log)
UNARY(log1p)
UNARY(erf)
UNARY(erfc)
UNARY(floor)
UNARY(sqrt)
UNARY(tanh)
UNARY(sin)
UNARY(cos)
UNARY(fabs)
BINARY(pow)
BINARY(fmax)
#undef UNARY
#undef BINARY

inline float fmaf(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
inline float rsqrt(float x) { return 1 / sqrt(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float sinpif(float x) { return sin(x * 3.141592653589793); }
inline float cospif(float x) { return cos(x * 3.141592653589793); }
inline float __expf(float x) { return exp(x); }
inline float __fdividef(float x, float y) { return x / y; }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }

// On a GPU, `common.cu` has these in PTX.
inline void store_four(unsigned* to, const unsigned* words) {
    if ((unsigned long)to % 16 != 0) __builtin_trap();
    __builtin_memcpy(to, words, 16);
}
inline float f16_to_f32(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
inline unsigned short f32_to_f16(float x) {
    return __builtin_bit_cast(unsigned short, (_Float16)x);
}
inline unsigned short f32_to_bf16(float x) {
    unsigned bits = __builtin_bit_cast(unsigned, x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
