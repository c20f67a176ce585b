// Adds rows into a table without atomics: they are sorted by their place, and each run is summed.
using namespace pb;

// Places in the fewest bytes, which then sort in the fewest sweeps.
template <class K> __global__ void clamp_places(const i64* index, K* places, i64 count, i64 length) {
  if (i64 i = thread_index(); i < count) places[i] = min(max(index[i], 0ll), length - 1);
}

// From (outer, count, width) into (outer, length, width), in packs of N floats. A thread takes one column of a
// `chunk` of the rows, in their `order` if there is one. It adds to the table each run that ends before its
// last row, and which therefore ends in no other chunk. The last run goes to `rest`, for the next launch.
template <class K, int N>
__global__ __launch_bounds__(256) void add_rows(
    const K* __restrict__ places, const i64* __restrict__ order, const Pack<float, N>* __restrict__ rows,
    Pack<float, N>* table, K* rest_places, Pack<float, N>* rest, i64 threads, i64 count, i64 length, i64 width,
    int chunk) {
  constexpr int AHEAD = 4;
  const i64 id = thread_index(), chunks = (count + chunk - 1) / chunk;
  if (id >= threads) return;
  const i64 column = id % width, part = id / width % chunks, outer = id / width / chunks, first = part * chunk;
  const int size = min(i64(chunk), count - first);
  rows += outer * count * width + column, table += outer * length * width + column;
  auto source = [&](int i) {
    i64 at = first + min(i, size - 1);
    return order ? order[at] : at;
  };
  double sums[N];
#pragma unroll
  for (double& sum : sums) sum = -0.0;
  i64 from[AHEAD + 1];
#pragma unroll
  for (int j = 0; j <= AHEAD; ++j) from[j] = source(j);
  for (int i = 0; i < size; i += AHEAD) {
    K to[AHEAD + 1];
    Pack<float, N> terms[AHEAD], held[AHEAD];
#pragma unroll
    for (int j = 0; j <= AHEAD; ++j) {
      to[j] = places[from[j]];
      if (j < AHEAD) terms[j] = rows[from[j] * width];
      from[j] = source(i + AHEAD + j);
    }
    auto ends = [&](int j) { return to[j] != to[j + 1] || (chunks == 1 && i + j + 1 == size); };
#pragma unroll
    for (int j = 0; j < AHEAD; ++j)
      if (ends(j)) held[j] = table[to[j] * width];
#pragma unroll
    for (int j = 0; j < AHEAD; ++j) {
      if (i + j >= size) break;
#pragma unroll
      for (int n = 0; n < N; ++n) sums[n] += terms[j].v[n];
      if (!ends(j)) continue;
#pragma unroll
      for (int n = 0; n < N; ++n) held[j].v[n] += sums[n], sums[n] = -0.0;
      table[to[j] * width] = held[j];
    }
  }
  if (chunks == 1) return;
  Pack<float, N> last;
#pragma unroll
  for (int n = 0; n < N; ++n) last.v[n] = sums[n];
  rest[id] = last;
  if (!column && !outer) rest_places[part] = places[source(size)];
}
