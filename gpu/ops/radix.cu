// A stable radix sort of long rows, a byte at a time, with one sweep over memory for each byte: Adinets and
// Merrill's Onesweep. The values themselves move, so zeros keep their sign and NaNs their bits.

constexpr int DIGITS = 256;

// A key with no more bytes than the value.
template <class T> auto radix_key(T x) {
  if constexpr (sizeof(T) < 4 && T(-1) < T(0)) return key_of(x) + (1u << (8 * sizeof(T) - 1));
  else return key_of(x);
}
template <class T> unsigned digit_of(T x, int byte) { return unsigned(radix_key(x) >> 8 * byte) % DIGITS; }

// It starts as zeros, like the counts.
struct Progress {
  unsigned varying;     // a bit for each byte in which the keys of some row differ. Other bytes need no sweep
  unsigned tickets[8];  // for each byte, the tiles that blocks have taken
};

// Counts the digits of each byte into (rows, bytes, DIGITS). A block takes a `chunk` of a row.
template <class T>
__global__ __launch_bounds__(DIGITS) void count_digits(const T* __restrict__ x, unsigned* totals, Progress* progress,
                                                       unsigned length, unsigned chunk, unsigned chunks) {
  constexpr int BYTES = sizeof(T), AHEAD = 8;
  __shared__ unsigned counts[BYTES][DIGITS];
  const unsigned row = blockIdx.x / chunks, start = blockIdx.x % chunks * chunk, end = min(start + chunk, length);
  x += i64(row) * length, totals += i64(row) * BYTES * DIGITS;
  for (int byte = 0; byte < BYTES; ++byte) counts[byte][threadIdx.x] = 0;
  __syncthreads();
  for (unsigned i = start + threadIdx.x; i < end; i += AHEAD * DIGITS) {
    T values[AHEAD];
#pragma unroll
    for (int j = 0; j < AHEAD; ++j) values[j] = x[min(i + j * DIGITS, end - 1)];
#pragma unroll
    for (int j = 0; j < AHEAD; ++j) {
      if (i + j * DIGITS >= end) break;
#pragma unroll
      for (int byte = 0; byte < BYTES; ++byte) atomicAdd(&counts[byte][digit_of(values[j], byte)], 1u);
    }
  }
  __syncthreads();
  unsigned varying = 0;
  for (int byte = 0; byte < BYTES; ++byte) {
    if (unsigned count = counts[byte][threadIdx.x]) atomicAdd(totals + byte * DIGITS + threadIdx.x, count);
    varying |= unsigned(counts[byte][digit_of(x[0], byte)] != end - start) << byte;
  }
  if (!threadIdx.x) atomicOr(&progress->varying, varying);
}

// For each of the first DIGITS threads, the sum of `x` over the threads before it. All threads must call it.
inline unsigned sum_before(unsigned x) {
  __shared__ unsigned of_warp[32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  unsigned through = x;
#pragma unroll
  for (int reach = 1; reach < 32; reach *= 2)
    if (unsigned earlier = __shfl_up_sync(~0u, through, reach); lane >= reach) through += earlier;
  __syncthreads();
  if (lane == 31) of_warp[warp] = through;
  __syncthreads();
#pragma unroll
  for (int w = 0; w < DIGITS / 32; ++w) through += w < warp ? of_warp[w] : 0;
  return through - x;
}

// The lanes that hold the same digit. The hardware's own match is slower, unless few digits occur.
inline unsigned lanes_with(unsigned digit) {
  unsigned same = ~0u;
#pragma unroll
  for (int bit = 1; bit < DIGITS; bit *= 2) {
    unsigned vote;
    asm volatile(
        "{ .reg .pred set; and.b32 %0, %1, %2; setp.ne.u32 set, %0, 0;"
        "  vote.sync.ballot.b32 %0, set, 0xffffffff; @!set not.b32 %0, %0; }"
        : "=r"(vote) : "r"(digit), "r"(bit));
    same &= vote;
  }
  return same;
}

// For each digit a tile reports its own count, and then where that digit's next element goes.
constexpr unsigned COUNTED = 1u << 30, PLACED = 1u << 31;

// Where a tile's first element of some digit goes, from the reports of the `earlier` tiles of its row.
inline unsigned look_back(const volatile unsigned* report, int earlier) {
  constexpr int AHEAD = 4;
  for (unsigned sum = 0, back = 1;;) {
    unsigned seen[AHEAD];
#pragma unroll
    for (int j = 0; j < AHEAD; ++j) seen[j] = report[-min(int(back) + j, earlier) * DIGITS];
#pragma unroll
    for (int j = 0; j < AHEAD; ++j) {
      if (!seen[j]) break;
      sum += seen[j] % COUNTED, ++back;
      if (seen[j] & PLACED) return sum;
    }
  }
}

// Sorts by one byte. Sweeps alternate between the two halves of `keys`, and of `places`; the first reads `x`,
// and the last writes to the first half. With PLACES, that one writes only `order`.
template <class T, bool PLACES, int THREADS, int ITEMS>
__global__ __launch_bounds__(THREADS, 768 / THREADS) void sweep(
    const T* x, T* keys, T* other_keys, unsigned* places, unsigned* other_places, i64* order, const unsigned* totals,
    Progress* progress, unsigned* reports, int byte, unsigned length, unsigned tiles) {
  constexpr int WARPS = THREADS / 32, TILE = THREADS * ITEMS;
  __shared__ unsigned short counts[WARPS][DIGITS];
  __shared__ unsigned shifts[DIGITS], ticket;
  extern __shared__ Pack<int, 4> memory[];
  T* sorted = reinterpret_cast<T*>(memory);
  unsigned* sorted_places = reinterpret_cast<unsigned*>(sorted + TILE);

  const unsigned varying = max(progress->varying, 1u);
  if (!(varying >> byte & 1)) return;
  const int later = __popc(varying >> byte) - 1, lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const bool is_first = __ffs(varying) == byte + 1;
  // A block waits only for tiles that others have taken, in whatever order the device starts blocks.
  if (!threadIdx.x) ticket = atomicAdd(progress->tickets + byte, 1u);
  for (int d = lane; d < DIGITS / 2; d += 32) reinterpret_cast<unsigned*>(counts[warp])[d] = 0;
  __syncthreads();
  const unsigned row = ticket / tiles, tile = ticket % tiles, start = tile * TILE;
  const int size = min(length - start, unsigned(TILE)), mine = warp * 32 * ITEMS + lane;
  const i64 origin = i64(row) * length;
  const T* from = (is_first ? x : later % 2 ? keys : other_keys) + origin + start + mine;
  volatile unsigned* report = reports + (i64(byte) * gridDim.x + ticket) * DIGITS + threadIdx.x;

  T values[ITEMS];
  unsigned ranks[ITEMS];  // among the warp's elements of that digit, which is in the upper half
#pragma unroll
  for (int j = 0; j < ITEMS; ++j) values[j] = mine + 32 * j < size ? from[32 * j] : T();
#pragma unroll
  for (int j = 0; j < ITEMS; ++j) {
    const unsigned digit = mine + 32 * j < size ? digit_of(values[j], byte) : DIGITS - 1;
    const unsigned same = lanes_with(digit), rank = counts[warp][digit] + __popc(same & ((1u << lane) - 1));
    __syncwarp();
    if (same >> lane == 1) counts[warp][digit] = rank + 1;
    __syncwarp();
    ranks[j] = digit << 16 | rank;
  }
  __syncthreads();

  // From here a thread looks after a digit. The filling of a row's last tile is counted, but nothing follows it.
  const bool has_digit = threadIdx.x < DIGITS;
  unsigned count = 0, target = 0;
  if (has_digit) {
#pragma unroll
    for (int w = 0; w < WARPS; ++w) count += counts[w][threadIdx.x];
  }
  if (!tile) target = sum_before(has_digit ? totals[(i64(row) * sizeof(T) + byte) * DIGITS + threadIdx.x] : 0);
  if (has_digit) *report = (tile ? COUNTED : PLACED) | (target + count);
  const unsigned slot = sum_before(count);
  if (has_digit) {
    unsigned next = slot;
#pragma unroll
    for (int w = 0; w < WARPS; ++w) {
      const unsigned held = counts[w][threadIdx.x];
      counts[w][threadIdx.x] = next, next += held;
    }
  }
  __syncthreads();
#pragma unroll
  for (int j = 0; j < ITEMS; ++j) sorted[ranks[j] = counts[warp][ranks[j] >> 16] + ranks[j] % 65536] = values[j];
  if constexpr (PLACES) {
    const unsigned* given = (later % 2 ? places : other_places) + origin + start + mine;
    unsigned was[ITEMS];
#pragma unroll
    for (int j = 0; j < ITEMS; ++j) was[j] = is_first || mine + 32 * j >= size ? start + mine + 32 * j : given[32 * j];
#pragma unroll
    for (int j = 0; j < ITEMS; ++j) sorted_places[ranks[j]] = was[j];
  }
  if (has_digit) {
    if (tile) target = look_back(report, tile), *report = PLACED | (target + count);
    shifts[threadIdx.x] = target - slot;
  }
  __syncthreads();

  T* to = (later % 2 ? other_keys : keys) + origin;
  unsigned* places_to = (later % 2 ? other_places : places) + origin;
#pragma unroll
  for (int j = 0; j < ITEMS; ++j) {
    const int i = j * THREADS + threadIdx.x;
    if (i >= size) break;
    const T value = sorted[i];
    const unsigned at = shifts[digit_of(value, byte)] + i;
    if (!PLACES) to[at] = value;
    else if (later) to[at] = value, places_to[at] = sorted_places[i];
    else order[origin + at] = sorted_places[i];
  }
}
