// Philox4x32-10, as `ops/random.rs` defines it.

// Remembers the last block, which neighbouring positions share.
struct Philox {
    u64 key;
    u64 block = ~0ull;
    u32 a = 0, b = 0, c = 0, d = 0;

    u32 word(u64 position) {
        seek(position);
        return position & 2 ? (position & 1 ? d : c) : (position & 1 ? b : a);
    }

    f32 uniform(u64 position) { return (word(position) >> 8) * 0x1p-24f; }

    f32 normal(u64 position) {
        seek(position);
        u32 first = position & 2 ? c : a, second = position & 2 ? d : b;
        f32 radius = sqrt(-2 * log(((first >> 8) + 1) * 0x1p-24f));
        f32 half_turns = (second >> 8) * 0x1p-23f;
        return radius * (position & 1 ? sinpif(half_turns) : cospif(half_turns));
    }

    void seek(u64 position) {
        if (position / 4 == block) return;
        block = position / 4;
        a = block, b = block >> 32, c = 0, d = 0;
        u32 low = key, high = key >> 32;
#pragma unroll
        for (int round = 0; round < 10; round++) {
            u64 first = 0xD2511F53ull * a, second = 0xCD9E8D57ull * c;
            a = (u32)(second >> 32) ^ b ^ low;
            b = second;
            c = (u32)(first >> 32) ^ d ^ high;
            d = first;
            low += 0x9E3779B9;
            high += 0xBB67AE85;
        }
    }
};
