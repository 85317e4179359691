// What CUDA C++ has built in, for g++. Precedes the source of every kernel.

#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
// A host thread runs one block at a time.
#define __shared__ static thread_local

namespace emulator {

struct Dim3 {
    unsigned x, y, z;
};
enum Reason : unsigned { BARRIER, SHUFFLE };

// As in `order.rs`.
struct Access {
    unsigned long start, bytes;
    bool writes;
};

// What other streams may be doing meanwhile. As in `grid.rs`.
struct Rivals {
    const Access* accesses;
    unsigned long count;
    bool has_raced;
};

// As in `grid.rs`.
struct Thread {
    Dim3 index, block, block_size, grid_size;
    unsigned (*suspend)(Thread*, Reason, unsigned value, unsigned mask);
    Rivals* rivals;
};

static thread_local Thread* running;

// Whether any launch has had rivals. Most never do, and this is quicker to read than `running`.
static bool is_contested;

#define UNWATCHED [[gnu::no_sanitize("kernel-address", "alignment")]]

UNWATCHED static void watch(void* address, unsigned long bytes, bool writes) {
    Rivals* rivals = running->rivals;
    for (const Access* it = rivals->accesses; it != rivals->accesses + rivals->count; it++) {
        unsigned long start = (unsigned long)address;
        bool overlaps = start < it->start + it->bytes && it->start < start + bytes;
        if (overlaps && (writes || it->writes)) rivals->has_raced = true;
    }
}

UNWATCHED static void enter(Thread* thread) {
    running = thread;
    if (thread->rivals->count) __atomic_store_n(&is_contested, true, __ATOMIC_RELAXED);
}

UNWATCHED inline unsigned suspend(Reason reason, unsigned value, unsigned mask) {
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

// `-fsanitize=kernel-address` calls these before each load and store.
#define WATCH(name, parameters, bytes, writes)                          \
    extern "C" UNWATCHED void __asan_##name##_noabort parameters {      \
        if (__atomic_load_n(&emulator::is_contested, __ATOMIC_RELAXED)) \
            emulator::watch(address, bytes, writes);                    \
    }
#define BOTH(size, parameters, bytes) \
    WATCH(load##size, parameters, bytes, false) WATCH(store##size, parameters, bytes, true)
BOTH(1, (void* address), 1)
BOTH(2, (void* address), 2)
BOTH(4, (void* address), 4)
BOTH(8, (void* address), 8)
BOTH(16, (void* address), 16)
BOTH(N, (void* address, long bytes), bytes)
extern "C" void __asan_handle_no_return() {}
#undef BOTH
#undef WATCH
#undef UNWATCHED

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
inline unsigned atomicInc(unsigned* at, unsigned last) {
    unsigned old = *at;
    *at = old >= last ? 0 : old + 1;
    return old;
}
inline void __threadfence() {}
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
inline float __fadd_rn(float x, float y) { return x + y; }
inline double __dadd_rn(double x, double y) { return x + y; }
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
