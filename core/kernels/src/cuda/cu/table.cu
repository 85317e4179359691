// The jobs of a launch that works on many arrays, as `launch/table.rs` lays them out in its
// parameters. Each job has a run of blocks.

template <class Job> struct Table {
    static constexpr int BYTES = 4000;

    i64 count;
    struct {
        // The block after its last.
        i64 end;
        Job job;
    } rows[(BYTES - 8) / (8 + sizeof(Job))];

    // This block's job. `block` gets its number within that.
    const Job& find(i64& block) const {
        int low = 0, high = count - 1;
        while (low < high) {
            int middle = (low + high) / 2;
            if (blockIdx.x < rows[middle].end) high = middle;
            else low = middle + 1;
        }
        block = blockIdx.x - (low > 0 ? rows[low - 1].end : 0);
        return rows[low].job;
    }
};
