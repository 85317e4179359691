// The instructions that have no name in CUDA C++, except Hopper's. Precedes the other files.
//
// The host defines ELEMENT ("bf16" or "f16"), HEAD (the head size, a multiple of 8 up to 256), and
// DROPOUT, SPARSE and WGMMA (true or false).

typedef unsigned int u32;
typedef unsigned long long u64;

#define DEVICE __device__ __forceinline__
#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)

#ifndef __CUDACC_RTC__
// The emulator's versions.
#include "tensor_cores.hpp"
#else

DEVICE u32 pack(float low, float high) {
    u32 pair;
    asm("cvt.rn." ELEMENT "x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    return pair;
}

DEVICE float widen(unsigned short element) {
    if (ELEMENT[0] == 'b') return __uint_as_float((u32)element << 16);
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(element));
    return wide;
}

DEVICE float power_of_two(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// Shared memory is named by 32-bit addresses.
extern __shared__ __align__(1024) char shared_memory[];

DEVICE u32 shared_start() { return (u32)__cvta_generic_to_shared(shared_memory); }

template <typename T> DEVICE T& shared_at(u32 address) {
    return *(T*)__cvta_shared_to_generic(address);
}

// Starts to copy 16 bytes, or to write zeros in their place.
DEVICE void fetch_chunk(u32 to, const void* from, bool present) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :: "r"(to), "l"(from), "r"(present ? 16 : 0) : "memory");
}

// Returns once this thread's chunks have arrived.
DEVICE void await_chunks() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Reads four 8 x 8 matrices. Each lane names one of their rows.
#define LOAD_MATRICES(form, to, address)                                                   \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(address) : "memory")

// Adds a 16 x 8 x 16 product to four of each thread's sums.
DEVICE void multiply_add_8(float* c, const u32* a, const u32* b) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32." ELEMENT "." ELEMENT ".f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

#endif
