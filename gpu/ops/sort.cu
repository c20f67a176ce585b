// A stable merge sort of rows, and a search in sorted rows. A block sorts a tile, which holds many short
// rows or a piece of a long one; sorted pieces are then merged in pairs, a tile of output for each block.

constexpr int THREADS = 256, ITEMS = 8, TILE = THREADS * ITEMS;

template <class K, class I> struct Tile {
  K keys[TILE + THREADS];
  I places[TILE + THREADS];

  // Skewed, so that threads whose items are ITEMS apart use different banks.
  K& key(int i) { return keys[i + i / ITEMS]; }
  I& place(int i) { return places[i + i / ITEMS]; }

  void put(const K (&k)[ITEMS], const I (&p)[ITEMS]) {
    __syncthreads();
#pragma unroll
    for (int j = 0; j < ITEMS; ++j) key(threadIdx.x * ITEMS + j) = k[j], place(threadIdx.x * ITEMS + j) = p[j];
    __syncthreads();
  }

  // The ITEMS that follow the first `skip` in the merger of [a, b) and [b, end). Ties go to the first run.
  void merge(int a, int b, int end, int skip, K (&k)[ITEMS], I (&p)[ITEMS]) {
    int middle = b, low = max(0, skip - (end - b)), high = min(skip, b - a);
    while (low < high) {
      int probe = (low + high) / 2;
      if (key(a + probe) <= key(b + skip - 1 - probe)) low = probe + 1;
      else high = probe;
    }
    a += low, b += skip - low;
    K left = key(min(a, TILE - 1)), right = key(min(b, TILE - 1));
#pragma unroll
    for (int j = 0; j < ITEMS; ++j) {
      bool first = b >= end || (a < middle && left <= right);
      int taken = first ? a++ : b++;
      k[j] = first ? left : right, p[j] = place(min(taken, TILE - 1));
      (first ? left : right) = key(min(taken + 1, TILE - 1));
    }
  }
};

// Where a pass writes: the keys and places for the next pass or, if it is the last, the result.
template <class K, class I> void emit(K* keys, I* places, i64* result, i64 at, K key, I place) {
  if (result) result[at] = place;
  else keys[at] = key, places[at] = place;
}

// Sorts pieces of 2^shift elements, `pieces` to a row. Short ones are filled up with the largest key.
template <class T, class K, class I>
__global__ __launch_bounds__(THREADS) void sort_tiles(const T* x, K* keys, I* places, i64* result, i64 rows,
                                                      i64 length, int shift, unsigned pieces) {
  __shared__ Tile<K, unsigned short> tile;
  const int width = 1 << shift, mine = threadIdx.x * ITEMS;
  const i64 first_row = i64(blockIdx.x / pieces) * (TILE >> shift), start = i64(blockIdx.x % pieces) * TILE;
  auto address = [&](int i) {
    i64 row = first_row + (i >> shift), column = start + (i & (width - 1));
    return row < rows && column < length ? row * length + column : -1;
  };
#pragma unroll
  for (int j = 0; j < ITEMS; ++j) {
    int i = j * THREADS + threadIdx.x;
    i64 at = address(i);
    tile.key(i) = at < 0 ? ~K(0) : key_of(x[at]);
  }
  __syncthreads();
  K k[ITEMS];
  unsigned short p[ITEMS];
#pragma unroll
  for (int j = 0; j < ITEMS; ++j) k[j] = tile.key(mine + j), p[j] = (mine + j) & (width - 1);
#pragma unroll
  for (int round = 0; round < ITEMS; ++round) {  // swapping only neighbours keeps ties in order
#pragma unroll
    for (int j = 1 + round % 2; j < ITEMS; j += 2) {
      if ((j & (width - 1)) && k[j] < k[j - 1]) {
        K key = k[j];
        unsigned short place = p[j];
        k[j] = k[j - 1], p[j] = p[j - 1], k[j - 1] = key, p[j - 1] = place;
      }
    }
  }
  tile.put(k, p);
  for (int run = ITEMS; run < width; run *= 2) {
    int a = mine & -(2 * run);
    tile.merge(a, a + run, a + 2 * run, mine - a, k, p);
    tile.put(k, p);
  }
#pragma unroll
  for (int j = 0; j < ITEMS; ++j) {
    int i = j * THREADS + threadIdx.x;
    if (i64 at = address(i); at >= 0) emit(keys, places, result, at, tile.key(i), I(start + tile.place(i)));
  }
}

// How many of the first `skip` of the merger of two runs come from `a`. A warp probes 32 places at once.
template <class K> i64 split(const K* a, i64 a_size, const K* b, i64 b_size, i64 skip) {
  i64 low = max(0ll, skip - b_size), high = min(skip, a_size);
  while (low < high) {
    i64 gap = (high - low + 31) / 32, probe = low + threadIdx.x % 32 * gap;
    int passed = __popc(__ballot_sync(~0u, probe < high && a[probe] <= b[skip - 1 - probe]));
    high = min(high, low + passed * gap);
    if (passed) low += (passed - 1) * gap + 1;
  }
  return low;
}

// Merges neighbouring sorted runs of `run` elements, a multiple of TILE.
template <class K, class I>
__global__ __launch_bounds__(THREADS) void merge_runs(const K* in_keys, const I* in_places, K* keys, I* places,
                                                      i64* result, i64 run, i64 length, unsigned pieces) {
  __shared__ Tile<K, I> tile;
  __shared__ i64 splits[2];
  const i64 start = i64(blockIdx.x % pieces) * TILE, pair = start & -(2 * run), skip = start - pair;
  const i64 a = blockIdx.x / pieces * length + pair;
  const i64 a_size = min(run, length - pair), b_size = min(run, length - pair - a_size), b = a + a_size;
  const int count = min(i64(TILE), length - start), warp = threadIdx.x / 32;
  if (warp < 2) {
    i64 found = split(in_keys + a, a_size, in_keys + b, b_size, skip + warp * count);
    if (threadIdx.x % 32 == 0) splits[warp] = found;
  }
  __syncthreads();
  const int from_a = splits[1] - splits[0];
  const i64 a_first = a + splits[0], b_first = b + skip - splits[0] - from_a;
  K k[ITEMS];
  I p[ITEMS];
#pragma unroll
  for (int j = 0; j < ITEMS; ++j) {
    int i = min(j * THREADS + int(threadIdx.x), count - 1);
    i64 at = (i < from_a ? a_first : b_first) + i;
    k[j] = in_keys[at], p[j] = in_places[at];
  }
#pragma unroll
  for (int j = 0; j < ITEMS; ++j) tile.key(j * THREADS + threadIdx.x) = k[j], tile.place(j * THREADS + threadIdx.x) = p[j];
  __syncthreads();
  tile.merge(0, from_a, count, min(int(threadIdx.x) * ITEMS, count), k, p);
  tile.put(k, p);
#pragma unroll
  for (int j = 0; j < ITEMS; ++j) {
    int i = j * THREADS + threadIdx.x;
    if (i < count) emit(keys, places, result, a + skip + i, tile.key(i), tile.place(i));
  }
}

// For each value, how many of its row of the table are smaller or, with `right`, not larger.
template <class T>
__global__ void search(const T* table, const T* values, i64* result, i64 count, i64 per_row, i64 length, bool right) {
  for (i64 i = thread_index(); i < count; i += thread_count()) {
    const T* row = table + (per_row == count ? 0 : i / per_row * length);
    auto wanted = key_of(values[i]);
    i64 low = 0, high = length;
    while (low < high) {
      i64 probe = (low + high) >> 1;
      auto key = key_of(row[probe]);
      if (key < wanted || (right && key == wanted)) low = probe + 1;
      else high = probe;
    }
    result[i] = low;
  }
}
