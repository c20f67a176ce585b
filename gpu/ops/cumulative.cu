// Scans along the middle axis of (outer, length, inner). A team of lanes walks through one chunk of a line.
// A long line takes two passes: the first finds the total of each chunk, and the second starts from their
// scan. The order of operations is fixed, so the result is the same in every run.

constexpr int ITEMS = 4;

template <class M> M from_lane(M m, int lane, int team) {
  int words[sizeof(M) / 4];
  memcpy(words, &m, sizeof m);
#pragma unroll
  for (int& word : words) word = shuffle(word, lane, team);
  memcpy(&m, words, sizeof m);
  return m;
}

// The scan over a team of lanes, up to and with this one.
template <class M> M running(M m, int lane, int team) {
#pragma unroll 1
  for (int reach = 1; reach < team; reach *= 2) {
    M earlier = from_lane(m, lane - reach, team);
    if (lane >= reach) m = earlier.then(m);
  }
  return m;
}

// With T = M, it scans totals. Without a `result`, it writes each chunk's total; with one, it reads the
// scanned `totals`, if there are several chunks.
template <class M, class T, bool OF_TOTALS>
__global__ __launch_bounds__(256) void scan(const T* a, const T* b, T* result, M* totals, i64 teams, int team,
                                            i64 length, i64 inner, i64 chunk, i64 chunks, bool reverse) {
  const int lane = threadIdx.x & (team - 1);
  const i64 id = thread_index() >> (__ffs(team) - 1), group = inner == 1 ? id : id / inner;
  const i64 outer = chunks == 1 ? group : group / chunks, start = (group - outer * chunks) * chunk;
  const i64 size = id < teams ? min(chunk, length - start) : 0, step = reverse ? -inner : inner;
  const i64 first = (outer * length + (reverse ? length - 1 - start : start)) * inner + (id - group * inner);
  M carry = result && start && size ? totals[id - inner] : M::identity();
  for (i64 done = 0; done < chunk; done += team * ITEMS) {  // as often in every lane of the warp
    const i64 mine = done + lane * ITEMS;
    M items[ITEMS];
#pragma unroll
    for (int j = 0; j < ITEMS; ++j) {
      if (mine + j >= size) items[j] = M::identity();
      else if constexpr (OF_TOTALS) items[j] = a[first + (mine + j) * step];
      else items[j] = M::load(a, b, first + (mine + j) * step);
    }
#pragma unroll
    for (int j = 1; j < ITEMS; ++j) items[j] = items[j - 1].then(items[j]);
    M through = items[ITEMS - 1], before = carry;
    if (team > 1) {
      through = running(through, lane, team);
      M earlier = from_lane(through, lane - 1, team);
      if (lane) before = carry.then(earlier);
      through = from_lane(through, team - 1, team);
    }
    carry = carry.then(through);
#pragma unroll
    for (int j = 0; j < ITEMS; ++j) {
      if (!result || mine + j >= size) break;
      if constexpr (OF_TOTALS) result[first + (mine + j) * step] = before.then(items[j]);
      else result[first + (mine + j) * step] = T(before.then(items[j]).value());
    }
  }
  if (!result && size && !lane) totals[id] = carry;
}

// ---- Long contiguous rows, in one pass ----

constexpr int THREADS = 256, FAN = 32;

// A total that one block leaves for others. Each word carries its own mark, so none needs a fence.
template <class M> struct Report {
  static constexpr int WORDS = sizeof(M) / 4;
  volatile u64 marked[WORDS];  // zeros until it is written

  void write(M total) {
    unsigned words[WORDS];
    memcpy(words, &total, sizeof total);
#pragma unroll
    for (int i = 0; i < WORDS; ++i) marked[i] = 1ull << 32 | words[i];
  }
  M await() const {
    unsigned words[WORDS];
    for (u64 marks = 0; !(marks >> 32);) {
      marks = ~0ull;
#pragma unroll
      for (int i = 0; i < WORDS; ++i) {
        const u64 word = marked[i];
        words[i] = word, marks &= word;
      }
    }
    M total;
    memcpy(&total, words, sizeof total);
    return total;
  }
};

// A block scans a tile of a row. The tiles' totals form a tree, in which FAN of a level make one of the next.
// What precedes a tile is the earlier siblings of each of its ancestors: a warp takes each level, so the
// order of operations does not depend on which tiles finish first. Each row has `2 * tiles` reports.
template <class M, class T, int OPERANDS, int EACH>
__global__ __launch_bounds__(THREADS) void scan_rows(const T* a, const T* b, T* result, unsigned* tickets,
                                                     Report<M>* reports, i64 length, unsigned tiles, bool reverse) {
  constexpr int TILE = THREADS * EACH, WARPS = THREADS / 32;
  __shared__ T staged[OPERANDS][TILE + THREADS];  // skewed, so that threads use different banks
  __shared__ M of_warp[WARPS], of_level[WARPS];
  __shared__ unsigned ticket;
  // A block waits only for tiles that others have taken, in whatever order the device starts blocks.
  if (!threadIdx.x) ticket = tiles > 1 ? atomicAdd(tickets, 1u) : blockIdx.x;
  __syncthreads();
  const unsigned row = ticket / tiles, tile = ticket % tiles;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, step = reverse ? -1 : 1;
  const i64 start = i64(tile) * TILE, first = row * length + (reverse ? length - 1 - start : start);
  const int size = min(length - start, i64(TILE));
#pragma unroll
  for (int operand = 0; operand < OPERANDS; ++operand) {
    const T* from = (operand ? b : a) + first;
    T values[EACH];
#pragma unroll
    for (int j = 0; j < EACH; ++j) values[j] = from[min(j * THREADS + int(threadIdx.x), size - 1) * step];
#pragma unroll
    for (int j = 0; j < EACH; ++j)
      staged[operand][j * (THREADS + THREADS / EACH) + threadIdx.x + threadIdx.x / EACH] = values[j];
  }
  __syncthreads();
  // What fills the last tile follows all that is kept.
  const int mine = threadIdx.x * (EACH + 1);
  auto item = [&](int j) { return M::load(staged[0], staged[OPERANDS - 1], mine + j); };
  M through = item(0);
#pragma unroll 4
  for (int j = 1; j < EACH; ++j) through = through.then(item(j));
  through = running(through, lane, 32);
  if (lane == 31) of_warp[warp] = through;
  M before = from_lane(through, lane - 1, 32);
  if (!lane) before = M::identity();
  __syncthreads();
  const M through_warp = running(of_warp[lane % WARPS], lane % WARPS, WARPS);
  if (M earlier = from_lane(through_warp, warp - 1, WARPS); warp) before = earlier.then(before);

  if (tiles > 1) {
    M total = from_lane(through_warp, WARPS - 1, WARPS);
    reports += i64(row) * 2 * tiles;
    auto siblings = [&](const Report<M>* level, unsigned node) {
      M earlier = lane < node % FAN ? level[node - node % FAN + lane].await() : M::identity();
      return from_lane(running(earlier, lane, 32), 31, 32);
    };
    // The first warp goes on up while its node is the last of FAN, and reports each node that this completes.
    const int completed = (__ffs(~tile) - 1) / 5;
    int levels = 0;
    for (unsigned node = tile, nodes = tiles; node || levels <= completed;
         reports += nodes, node /= FAN, nodes /= FAN) {
      const bool completes = levels <= completed;
      if (warp == (completes ? 0 : levels)) {
        if (completes && !lane) reports[node].write(total);
        const M earlier = siblings(reports, node);
        if (!lane) of_level[levels] = earlier;
        total = earlier.then(total);
      }
      ++levels;
    }
    __syncthreads();
#pragma unroll 1
    for (int level = 0; level < levels; ++level) before = of_level[level].then(before);
  }
#pragma unroll 4
  for (int j = 0; j < EACH; ++j) before = before.then(item(j)), staged[0][mine + j] = T(before.value());
  __syncthreads();
#pragma unroll
  for (int j = 0; j < EACH; ++j)
    if (int i = j * THREADS + threadIdx.x; i < size) result[first + i * step] = staged[0][i + i / EACH];
}
