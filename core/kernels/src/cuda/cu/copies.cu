// Copies and converts many matrices with dense rows. A thread takes one pack.

struct Copy {
    i64 from, to, rows, width, from_pitch, to_pitch;
};

template <class From, class To, int N> KERNEL copies(const __grid_constant__ Table<Copy> table) {
    i64 block;
    const Copy& copy = table.find(block);
    u64 packs = ceil_div(copy.width, N), index = block * THREADS + threadIdx.x;
    i64 row = copy.rows == 1 ? index >= packs : index / packs, column = (index - row * packs) * N;
    if (row >= copy.rows) return;
    i64 left = copy.width - column;
    auto pack = Pack<From, N>::load((From*)copy.from + row * copy.from_pitch + column, 1, left);
    Pack<To, N>::rounding([&](int i) { return pack[i]; })
        .store((To*)copy.to + row * copy.to_pitch + column, 1, left);
}
