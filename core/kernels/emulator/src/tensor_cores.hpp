// What `flash/instructions.cu` has in PTX, and the built-ins that only those kernels use, for g++.
//
// Registers are laid out as in NVIDIA's PTX manual. Asynchronous copies happen at once.

#define __device__
#define __forceinline__ inline

struct alignas(8) float2 {
    float x, y;
};
struct alignas(16) uint4 {
    u32 x, y, z, w;
};

inline int min(int x, int y) { return x < y ? x : y; }
inline int max(int x, int y) { return x > y ? x : y; }
inline float fmaxf(float x, float y) { return __builtin_fmaxf(x, y); }
inline float __log2f(float x) { return __builtin_log2f(x); }
inline float power_of_two(float x) { return x < -126 ? 0 : __builtin_exp2f(x); }

inline void __syncwarp() { emulator::suspend(emulator::SHUFFLE, 0, 0); }

inline float __shfl_xor_sync(u32 lanes, float value, int mask) {
    return __uint_as_float(__shfl_xor_sync(lanes, __builtin_bit_cast(u32, value), mask));
}

// Calls `read(offers, lane)` once every lane of the warp has made its offer.
template <class T, class F> void trade(T offer, F read) {
    // Warps take turns only at barriers, so they can share these.
    static thread_local T offers[32];
    const int lane = threadIdx.x % 32;
    offers[lane] = offer;
    __syncwarp();
    read(offers, lane);
    __syncwarp();
}

inline u32 __shfl_sync(u32, u32 value, int from) {
    trade(value, [&](const u32* offers, int) { value = offers[from]; });
    return value;
}

inline bool __any_sync(u32, bool vote) {
    trade(vote, [&](const bool* votes, int) { EACH(lane, 32) vote |= votes[lane]; });
    return vote;
}

inline float widen(unsigned short element) {
    return ELEMENT[0] == 'b' ? __uint_as_float((u32)element << 16) : f16_to_f32(element);
}

inline u32 pack(float low, float high) {
    const auto narrow = ELEMENT[0] == 'b' ? f32_to_bf16 : f32_to_f16;
    return narrow(low) | (u32)narrow(high) << 16;
}

// As `SHARED_BYTES` in `driver.rs`.
static thread_local uint4 shared_memory[(163 << 10) / 16];

inline u32 shared_start() { return 0; }

template <typename T> T& shared_at(u32 address) { return *(T*)((char*)shared_memory + address); }

inline void fetch_chunk(u32 to, const void* from, bool present) {
    shared_at<uint4>(to) = present ? *(const uint4*)from : uint4{};
}

inline void await_chunks() {}

// Lane `8 * m + r` names row `r` of matrix `m`. Each lane gets two neighbours of each matrix.
inline void load_matrices(bool transposed, u32* to, u32 address) {
    using Row = const unsigned short*;
    trade((Row)&shared_at<uint4>(address), [&](const Row* rows, int lane) {
        const int row = lane / 4, column = lane % 4 * 2;
        EACH(matrix, 4) {
            const Row* own = rows + matrix * 8;
            to[matrix] = transposed ? own[column][row] | (u32)own[column + 1][row] << 16
                                    : own[row][column] | (u32)own[row][column + 1] << 16;
        }
    });
}

#define LOAD_MATRICES(form, to, address) load_matrices(form[0] != 0, to, address)

// It touches no global memory, so nothing need watch it.
[[gnu::no_sanitize("kernel-address", "alignment")]]
inline void multiply_add_8(float* c, const u32* a, const u32* b) {
    static thread_local float rows[16][16], columns[8][16];
    const int lane = threadIdx.x % 32, own = lane / 4, pair = lane % 4 * 2;
    EACH(i, 8) rows[own + i / 2 % 2 * 8][pair + i / 4 * 8 + i % 2] = widen(a[i / 2] >> i % 2 * 16);
    EACH(i, 4) columns[own][pair + i / 2 * 8 + i % 2] = widen(b[i / 2] >> i % 2 * 16);
    __syncwarp();
    EACH(i, 4) {
        const float *row = rows[own + i / 2 * 8], *column = columns[pair + i % 2];
        float sum = c[i];
        EACH(depth, 16) sum += row[depth] * column[depth];
        c[i] = sum;
    }
    __syncwarp();
}
