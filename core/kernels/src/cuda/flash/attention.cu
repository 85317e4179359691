// Attention, a tile of scores at a time.
//
// A block keeps one tile of rows, and streams the tiles that they meet through two slots, filling
// one while it reads the other. Several blocks share a multiprocessor, so that one's exponentials
// overlap another's products. The gradient is two kernels, one that keeps queries and one that
// keeps keys. Both compute the scores again, so nothing is summed atomically and every run gives
// the same bits. A block streams only the tiles from the first that it sees to the last.

// Limits the registers so that this many blocks fit, or fewer for the wider heads. As a template, a
// kernel is compiled only if it is asked for.
#define KERNEL(blocks) \
    template <int = 0> __global__ void __launch_bounds__(THREADS, PANELS > 1 ? 4 / PANELS : (blocks))

constexpr int SLOT_BYTES = 2 * TILE_BYTES;
// For the widest heads, only Hopper is known to have the shared memory for two.
constexpr int SLOTS = PANELS > 2 && !WGMMA ? 1 : 2;
// Nor do the gradients of their keys and values fit the registers, so two blocks share a tile.
constexpr int SHARES = PANELS > 2 ? 2 : 1;

// If there is only one slot, waits until every warp is done with it.
DEVICE bool frees_only_slot() {
    if (SLOTS == 1) __syncthreads();
    return SLOTS == 1;
}

// A block that keeps queries, and streams keys and values.
struct QueryBlock {
    u32 index, slots;
    Head at;
    // Late queries see the most keys, so they start first.
    int query;
    Visit visit;
    int steps;
    Matrix k, v;

    DEVICE QueryBlock(const Problem& p, u32 slots, u32 tiles)
        : index(blockIdx.x / tiles), slots(slots), at(p.head(index)),
          query((tiles - 1 - blockIdx.x % tiles) * ROWS), visit(p.by_queries, at.batch, query) {
        steps = SPARSE ? visit.end_tile() - visit.first_tile()
                       : tiles_in(p.last_key(query + ROWS - 1) + 1);
        k = matrix(p.k, at, p.keys);
        v = matrix(p.v, at, p.keys);
    }

    DEVICE int key(int step) const { return (visit.first_tile() + step) * ROWS; }
    DEVICE u32 keys(int step) const { return slots + (step & (SLOTS - 1)) * SLOT_BYTES; }
    DEVICE u32 values(int step) const { return keys(step) + TILE_BYTES; }

    DEVICE void fetch(int step) const {
        if (step >= steps) return;
        fetch_tile(keys(step), k, key(step));
        fetch_tile(values(step), v, key(step));
    }

    DEVICE void mask(const Problem& p, Sums& scores, int step, float hidden) const {
        if (SPARSE) visit.mask(scores, key(step), hidden);
        else mask_by_query(p, scores, query, key(step), hidden);
    }
};

// Returns once a block may store its results through its own tiles. If it took no step, they may
// still be on their way.
DEVICE void await_own_tiles() {
    if (SPARSE) await_chunks();
    __syncthreads();
}

// Shared memory: the queries, then the slots.
KERNEL(4) flash_forward(const __grid_constant__ Problem p) {
    const u32 queries = shared_start();
    const QueryBlock block(p, queries + TILE_BYTES, tiles_in(p.queries));
    fetch_tile(queries, matrix(p.q, block.at, p.queries), block.query);
    block.fetch(0);

    // Weights are 2^(score * rate - shift). `total` is this thread's share of their sum.
    const float rate = p.scale * LOG2_E;
    float shift[2] = {-3e38f, -3e38f}, total[2] = {};
    Sums out[PANELS] = {};
    for (int step = 0; step < block.steps; step++) {
        await_fetches();
        Sums scores;
        start_dots(scores, queries, block.keys(step));
        if (SLOTS > 1) block.fetch(step + 1);
        const u32 kept = kept_by_query(p, block.at, block.query, block.key(step));
        finish<0>(scores);
        block.mask(p, scores, step, -infinity());

        float most[2] = {scores.at[0], scores.at[2]};
        EACH(e, 32) most[side_of(e)] = fmaxf(most[side_of(e)], scores.at[e]);
        // The shift need only keep the weights in range, so it stays until one would pass 2^6.
        if (__any_sync(~0u, fmaxf(most[0] * rate - shift[0], most[1] * rate - shift[1]) > 6.0f)) {
            float shrink[2];
            EACH(side, 2) {
                const float raised = fmaxf(shift[side], row_max(most[side]) * rate);
                shrink[side] = power_of_two(shift[side] - raised);
                shift[side] = raised;
                total[side] *= shrink[side];
            }
            EACH(panel, PANELS) EACH(e, 32) out[panel].at[e] *= shrink[side_of(e)];
        }
        EACH(e, 32) {
            const float weight = power_of_two(fmaf(scores.at[e], rate, -shift[side_of(e)]));
            total[side_of(e)] += weight;
            scores.at[e] = kept >> e & 1 ? weight : 0.0f;
        }
        start_mix(out, rounded(scores), block.values(step));
        finish<0>(out);
        if (frees_only_slot()) block.fetch(step + 1);
    }

    float* log_sums = p.log_sums + (u64)block.index * p.queries;
    float factor[2];
    EACH(side, 2) {
        const float sum = row_sum(total[side]);
        factor[side] = SPARSE && sum == 0.0f ? 0.0f : __fdividef(p.keep_scale, sum);
        const int query = block.query + row_of(side);
        if (query < p.queries && lane() % 4 == 0) {
            log_sums[query] = (shift[side] + __log2f(sum)) * (1.0f / LOG2_E);
        }
    }
    await_own_tiles();
    store_tile(matrix(p.out, block.at, p.queries), block.query, queries, out, factor);
}

// The dot product of one row of each matrix, by the four threads that share the row.
DEVICE float row_dot(const Matrix& x, const Matrix& y, int row) {
    float sum = 0.0f;
    EACH(i, (HEAD + 31) / 32) {
        const int chunk = i * 4 + lane() % 4;
        uint4 a = {}, b = {};
        if (row < x.rows && chunk < HEAD / 8) {
            a = *(const uint4*)x.chunk(row, chunk);
            b = *(const uint4*)y.chunk(row, chunk);
        }
        const u32 left[4] = {a.x, a.y, a.z, a.w}, right[4] = {b.x, b.y, b.z, b.w};
        EACH(j, 8) sum += widen(left[j / 2] >> j % 2 * 16) * widen(right[j / 2] >> j % 2 * 16);
    }
    return row_sum(sum);
}

// Also writes the notes. Shared memory: the queries, `dy`, then the slots.
KERNEL(WGMMA && !DROPOUT && !SPARSE ? 4 : 3) flash_query_grad(const __grid_constant__ Problem p) {
    const u32 queries = shared_start(), dys = queries + TILE_BYTES;
    const QueryBlock block(p, dys + TILE_BYTES, tiles_in(p.queries));
    const Matrix dy = matrix(p.dy, block.at, p.queries);
    fetch_tile(queries, matrix(p.q, block.at, p.queries), block.query);
    fetch_tile(dys, dy, block.query);
    block.fetch(0);

    const float* log_sums = p.log_sums + (u64)block.index * p.queries;
    float shift[2], mean[2];
    EACH(side, 2) {
        const int query = block.query + row_of(side);
        // An infinite shift gives the rows past the last query no weight. One that sees no key has
        // a shift of -∞, but the mask replaces all its weights.
        shift[side] = query < p.queries ? log_sums[query] * LOG2_E : infinity();
        mean[side] = row_dot(dy, matrix(p.out, block.at, p.queries), query);
    }
    float* notes = p.notes + 2 * ((u64)block.index * tiles_in(p.queries) * ROWS + block.query);
    if (lane() % 4 == 0) EACH(side, 2) {
        notes[row_of(side)] = shift[side];
        notes[ROWS + row_of(side)] = mean[side];
    }

    const float rate = p.scale * LOG2_E;
    Sums dq[PANELS] = {};
    for (int step = 0; step < block.steps; step++) {
        await_fetches();
        Sums scores, grads, weights;
        start_dots(scores, queries, block.keys(step));
        start_dots(grads, dys, block.values(step));
        if (SLOTS > 1) block.fetch(step + 1);
        const u32 kept = kept_by_query(p, block.at, block.query, block.key(step));
        finish<1>(scores);
        EACH(e, 32) weights.at[e] = power_of_two(fmaf(scores.at[e], rate, -shift[side_of(e)]));
        block.mask(p, weights, step, 0.0f);
        finish<0>(grads);
        EACH(e, 32) weights.at[e] *= dropped(p, kept, e, grads.at[e]) - mean[side_of(e)];
        start_mix(dq, rounded(weights), block.keys(step));
        finish<0>(dq);
        if (frees_only_slot()) block.fetch(step + 1);
    }
    await_own_tiles();
    store_tile(matrix(p.dq, block.at, p.queries), block.query, queries, dq, {p.scale, p.scale});
}

// Scores are transposed here: keys are rows. The steps go through each head of the group in turn.
// Shared memory: the keys, the values, the slots with queries and `dy`, then each slot's notes.
KERNEL(3) flash_key_grad(const __grid_constant__ Problem p) {
    const u32 keys = shared_start(), values = keys + TILE_BYTES;
    const u32 slots = values + TILE_BYTES, notes = slots + SLOTS * SLOT_BYTES;
    const u32 block = blockIdx.x / SHARES, first_panel = blockIdx.x % SHARES * (PANELS / SHARES);
    const u32 first_head = block / tiles_in(p.keys) * p.heads;
    const Head group = p.head(first_head);
    const int key = block % tiles_in(p.keys) * ROWS;
    const Visit visit(p.by_keys, group.batch, key);
    const int first_tile = SPARSE ? visit.first_tile() : max(key - p.reach, 0) / ROWS;
    const int tiles = tiles_in(p.queries), end_tile = SPARSE ? visit.end_tile() : tiles;

    struct Step {
        u32 head;
        int tile, slot;
    };
    const auto after = [&](Step step) -> Step {
        if (step.tile + 1 == end_tile) return {step.head + 1, first_tile, (step.slot + 1) % SLOTS};
        return {step.head, step.tile + 1, (step.slot + 1) % SLOTS};
    };
    const auto fetch = [&](Step step) {
        if (step.head == p.heads) return;
        const Head at = {group.batch, group.group, step.head};
        const u32 slot = slots + step.slot * SLOT_BYTES, part = threadIdx.x * 16;
        fetch_tile(slot, matrix(p.q, at, p.queries), step.tile * ROWS);
        fetch_tile(slot + TILE_BYTES, matrix(p.dy, at, p.queries), step.tile * ROWS);
        const u64 index = (u64)(first_head + step.head) * tiles + step.tile;
        const char* from = (const char*)p.notes + index * NOTE_BYTES + part;
        if (part < NOTE_BYTES) fetch_chunk(notes + step.slot * NOTE_BYTES + part, from, true);
    };
    fetch_tile(keys, matrix(p.k, group, p.keys), key);
    fetch_tile(values, matrix(p.v, group, p.keys), key);
    Step step = {SPARSE && first_tile == end_tile ? p.heads : 0, first_tile, 0};
    fetch(step);

    const float rate = p.scale * LOG2_E;
    Sums dk[PANELS / SHARES] = {}, dv[PANELS / SHARES] = {};
    for (; step.head < p.heads; step = after(step)) {
        await_fetches();
        const int query = step.tile * ROWS;
        const u32 queries = slots + step.slot * SLOT_BYTES, dys = queries + TILE_BYTES;
        const float* shifts = &shared_at<float>(notes + step.slot * NOTE_BYTES);
        const float* means = shifts + ROWS;
        Sums scores, grads, weights, survivors;
        start_dots(scores, keys, queries);
        start_dots(grads, values, dys);
        if (SLOTS > 1) fetch(after(step));
        const u32 kept = kept_by_key(p, {group.batch, group.group, step.head}, query, key);
        finish<1>(scores);
        EACH(e, 32) weights.at[e] = power_of_two(fmaf(scores.at[e], rate, -of_column(shifts, e)));
        if (SPARSE) visit.mask(weights, query, 0.0f);
        else mask_by_key(p, weights, query, key);
        EACH(e, 32) survivors.at[e] = kept >> e & 1 ? weights.at[e] : 0.0f;
        start_mix(dv, rounded(survivors), dys + first_panel * PANEL_BYTES);
        finish<1>(grads);
        EACH(e, 32) weights.at[e] *= dropped(p, kept, e, grads.at[e]) - of_column(means, e);
        start_mix(dk, rounded(weights), queries + first_panel * PANEL_BYTES);
        finish<0>(dv);
        finish<0>(dk);
        if (frees_only_slot()) fetch(after(step));
    }
    await_own_tiles();
    store_tile(matrix(p.dk, group, p.keys), key, keys, dk, {p.scale, p.scale}, first_panel);
    store_tile(matrix(p.dv, group, p.keys), key, values, dv, {p.keep_scale, p.keep_scale},
               first_panel);
}
