// Takes what a mask selects, in order. Each warp has a `chunk` of the mask, a multiple of 512 elements.
using namespace pb;

constexpr int WARPS = 8;

// Counts the true elements of each warp's chunk, and of each block's. The mask is aligned to 16 bytes.
__global__ __launch_bounds__(32 * WARPS) void count_true(const bool* __restrict__ mask, i64* of_block, i64* of_warp,
                                                         i64 size, i64 chunk) {
  const i64 warp = thread_index() / 32, end = min((warp + 1) * chunk, size), whole = end & -16;
  const int lane = threadIdx.x % 32;
  i64 count = warp * chunk < end && whole + lane < end && mask[whole + lane];
#pragma unroll 4
  for (i64 i = warp * chunk + 16 * lane; i < whole; i += 512) {
    const auto words = *reinterpret_cast<const Pack<unsigned, 4>*>(mask + i);
    count += (__popc(__vsetne4(words.v[0], 0)) + __popc(__vsetne4(words.v[1], 0))) +
             (__popc(__vsetne4(words.v[2], 0)) + __popc(__vsetne4(words.v[3], 0)));
  }
  const i64 in_warp = warp_sum(count), in_block = block_sum(count);
  if (!lane) of_warp[warp] = in_warp;
  if (!threadIdx.x) of_block[blockIdx.x] = in_block;
}

// Writes the first `count` selected elements of `x` or, without it, their positions.
template <class T, bool POSITIONS>
__global__ __launch_bounds__(32 * WARPS) void compact(
    const bool* __restrict__ mask, const i64* of_block, const i64* of_warp, const T* __restrict__ x,
    T* __restrict__ y, i64 size, i64 chunk, i64 count) {
  constexpr int AHEAD = 8;
  const i64 warp = thread_index() / 32, end = min((warp + 1) * chunk, size);
  const int lane = threadIdx.x % 32;
  i64 next = 0;
  for (int block = threadIdx.x; block < blockIdx.x; block += 32 * WARPS) next += of_block[block];
  next = block_sum(next) + warp_sum(lane < warp % WARPS ? of_warp[blockIdx.x * WARPS + lane] : 0);
  for (i64 first = warp * chunk; first < end; first += 32 * AHEAD) {
    const i64 mine = first + lane;
    const int left = min(end - mine, 32ll * AHEAD);
    bool taken[AHEAD];
    T values[AHEAD];
#pragma unroll
    for (int j = 0; j < AHEAD; ++j) taken[j] = 32 * j < left && mask[mine + 32 * j];
#pragma unroll
    for (int j = 0; j < AHEAD; ++j) {
      if constexpr (POSITIONS) values[j] = mine + 32 * j;
      else if (taken[j]) values[j] = x[mine + 32 * j];
    }
#pragma unroll
    for (int j = 0; j < AHEAD; ++j) {
      const unsigned lanes = __ballot_sync(~0u, taken[j]);
      const i64 at = next + __popc(lanes & ((1u << lane) - 1));
      if (taken[j] && at < count) y[at] = values[j];
      next += __popc(lanes);
    }
  }
}
