// Gather and scatter between paged memory and chunks, for pieces too small for the copy engine.
// Both sides are device memory.
//
// A piece starts at rows[r] + blocks[b] + pieces[p] in paged memory, and at cells[b] + r * pitch +
// p * width in its chunk. `table` has the lists rows, blocks, cells and pieces, one after another.
// A team of neighbouring threads copies one piece, so their accesses coalesce.

typedef unsigned long long u64;
typedef unsigned int u32;

template <typename Word>
static __device__ __forceinline__ void copy_words(u64 to, u64 from, u32 bytes, u32 member, u32 team) {
    Word* __restrict__ target = reinterpret_cast<Word*>(to);
    const Word* __restrict__ source = reinterpret_cast<const Word*>(from);
    const u32 words = bytes / sizeof(Word);
    u32 at = member;
    // Four reads before any write: few threads fill the bus only if each has several in flight.
#pragma unroll 1
    for (; at + 3 * team < words; at += 4 * team) {
        const Word a = source[at], b = source[at + team];
        const Word c = source[at + 2 * team], d = source[at + 3 * team];
        target[at] = a;
        target[at + team] = b;
        target[at + 2 * team] = c;
        target[at + 3 * team] = d;
    }
#pragma unroll 1
    for (; at < words; at += team) target[at] = source[at];
}

template <bool GATHER>
static __device__ __forceinline__ void copy_pieces(
    u32 pitch, const u64* table, u32 rows, u32 blocks, u32 pieces, u32 width, u32 team) {
    const u32 thread = blockIdx.x * blockDim.x + threadIdx.x, member = thread % team;
    const u32 teams = gridDim.x * blockDim.x / team, in_row = blocks * pieces;
    for (u32 piece = thread / team; piece < rows * in_row; piece += teams) {
        const u32 row = piece / in_row, block = piece % in_row / pieces, within = piece % pieces;
        const u64 paged = table[row] + table[rows + block] + table[rows + 2 * blocks + within];
        const u64 packed = table[rows + blocks + block] + row * pitch + within * width;
        const u64 to = GATHER ? packed : paged, from = GATHER ? paged : packed;
        const u64 low = to | from | width;
        if (low % 16 == 0) copy_words<uint4>(to, from, width, member, team);
        else if (low % 8 == 0) copy_words<u64>(to, from, width, member, team);
        else if (low % 4 == 0) copy_words<u32>(to, from, width, member, team);
        else if (low % 2 == 0) copy_words<unsigned short>(to, from, width, member, team);
        else copy_words<unsigned char>(to, from, width, member, team);
    }
}

// One launch copies under 2 GiB. `team` divides the number of threads.
extern "C" __global__ void __launch_bounds__(1024, 1) kvrack_gather(
    u32 pitch, const u64* table, u32 rows, u32 blocks, u32 pieces, u32 width, u32 team) {
    copy_pieces<true>(pitch, table, rows, blocks, pieces, width, team);
}

extern "C" __global__ void __launch_bounds__(1024, 1) kvrack_scatter(
    u32 pitch, const u64* table, u32 rows, u32 blocks, u32 pieces, u32 width, u32 team) {
    copy_pieces<false>(pitch, table, rows, blocks, pieces, width, team);
}
