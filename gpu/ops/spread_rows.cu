// Adds rows into a table by atomics, where most places get few. A place that gets more than a short sum is
// hot: its rows go to a slot of double precision instead. `Add` is scatter.cu's.

inline unsigned place_of(i64 index, unsigned length) { return min(max(index, 0ll), i64(length) - 1); }

// Gives each hot place a slot, counted from 1, and lists those places after their number. All starts as zeros.
__global__ void find_hot(const i64* index, unsigned* counts, unsigned* slots, unsigned* hot, unsigned count,
                         unsigned length, unsigned short_sum) {
  if (thread_index() >= count) return;
  const unsigned place = place_of(index[thread_index()], length);
  if (static_cast<volatile unsigned*>(counts)[place] > short_sum || atomicAdd(counts + place, 1u) != short_sum) return;
  const unsigned slot = atomicAdd(hot, 1u) + 1;
  slots[place] = slot, hot[slot] = place;
}

template <int N> void add_pack(float* at, Pack<float, N> terms) {
#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1201
  if constexpr (N == 4) {
    const auto [a, b, c, d] = terms.v;
    if (fminf(fminf(fabsf(a), fabsf(b)), fminf(fabsf(c), fabsf(d))) >= Add::TINY) {
      asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(at)),
                   "f"(a), "f"(b), "f"(c), "f"(d) : "memory");
      return;
    }
  }
#endif
#pragma unroll
  for (int n = 0; n < N; ++n) Add::atomic(at + n, terms.v[n]);
}

// A row is `width` packs of N floats, and a thread takes EACH of all the `packs`.
template <int N, int EACH>
__global__ __launch_bounds__(256) void add_spread(
    const i64* __restrict__ index, const unsigned* __restrict__ slots, const Pack<float, N>* __restrict__ rows,
    float* table, double* sums, unsigned packs, unsigned length, unsigned width) {
  const unsigned first = blockIdx.x * (256 * EACH) + threadIdx.x;
  Pack<float, N> terms[EACH];
  unsigned place[EACH], slot[EACH], column[EACH];
#pragma unroll
  for (int j = 0; j < EACH; ++j) {
    const unsigned i = min(first + 256 * j, packs - 1);
    terms[j] = rows[i], place[j] = place_of(index[i / width], length), column[j] = i % width;
  }
#pragma unroll
  for (int j = 0; j < EACH; ++j) slot[j] = slots[place[j]];
#pragma unroll
  for (int j = 0; j < EACH; ++j) {
    if (first + 256 * j >= packs) break;
    if (!slot[j]) add_pack(table + (i64(place[j]) * width + column[j]) * N, terms[j]);
    else
      for (int n = 0; n < N; ++n) atomicAdd(sums + (i64(slot[j] - 1) * width + column[j]) * N + n, terms[j].v[n]);
  }
}

__global__ void add_hot(const unsigned* hot, const double* sums, float* table, unsigned floats) {
  for (i64 i = thread_index(); i < i64(hot[0]) * floats; i += thread_count())
    table[i64(hot[1 + i / floats]) * floats + i % floats] += sums[i];
}
