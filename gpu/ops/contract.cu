// Contractions of tensors where they lie, whatever the order of their axes.
// If a long sum is cut into gridDim.y slices, each writes a whole result, and add_slices follows.

template <class T> T conj_if(bool flag, T x) { return flag ? conj(x) : x; }

// ---- Streaming: for contractions that do little arithmetic per element ----

// The threads of a block fill a box of kept and summed axes. Each takes its place in EACH boxes, and
// loops over the rest of the sum. A thread's mark is its output in the box, plus `outputs` times its
// lane in the sum. Adding a round's mark gives `limit` or more where the box sticks out of a summed axis.
enum { THREAD, BOX, ROUND };

template <class T, int EACH, class I, int DIGITS>
__global__ void __launch_bounds__(256)
    contract_stream(const T* a, const T* b, T* c,
                    const __grid_constant__ Walk<I, DIGITS> walk, I rounds, I rounds_each, I limit,
                    unsigned outputs, I size, bool conj_a, bool conj_b) {
  __shared__ Offsets<I> boxes[EACH], ahead[256];
  extern __shared__ Pack<int, 4> memory[];
  const Offsets<I> mine = walk.at(THREAD, threadIdx.x);
  for (unsigned i = threadIdx.x; i < EACH; i += blockDim.x) boxes[i] = walk.at(BOX, I(blockIdx.x) * EACH + i);
  T sums[EACH];
#pragma unroll
  for (int i = 0; i < EACH; i++) sums[i] = T(0);

  await_earlier();
  I first = blockIdx.y * rounds_each;
  const I stop = min(first + rounds_each, rounds);
  while (true) {
    unsigned count = min(stop - first, I(blockDim.x));
    if (threadIdx.x < count) ahead[threadIdx.x] = walk.at(ROUND, first + threadIdx.x);
    __syncthreads();
#pragma unroll(8 / EACH)
    for (unsigned r = 0; r < count; r++) {
      const Offsets<I> round = ahead[r];
      // Loading even where the box sticks out, from a safe place, keeps the loop free of branches.
      bool inside = mine.mark + round.mark < limit;
      I at_a = inside ? mine.a + round.a : 0, at_b = inside ? mine.b + round.b : 0;
#pragma unroll
      for (int i = 0; i < EACH; i++) {
        T x = conj_if(conj_a, a[at_a + boxes[i].a]), y = conj_if(conj_b, b[at_b + boxes[i].b]);
        sums[i] = inside ? T(multiply_add(x, y, sums[i])) : sums[i];
      }
    }
    if ((first += count) >= stop) break;
    __syncthreads();
  }

  if (outputs < blockDim.x) {
    T* partial = reinterpret_cast<T*>(memory) + mine.mark;
    for (unsigned lanes = blockDim.x / outputs; lanes > 1; lanes = (lanes + 1) / 2) {
      unsigned half = (lanes + 1) / 2 * outputs, end = lanes * outputs;
      if (half <= mine.mark && mine.mark < end) {
#pragma unroll
        for (int i = 0; i < EACH; i++) partial[i * blockDim.x] = sums[i];
      }
      __syncthreads();
      if (mine.mark + half < end) {
#pragma unroll
        for (int i = 0; i < EACH; i++) sums[i] += partial[i * blockDim.x + half];
      }
    }
    if (mine.mark >= outputs) return;
  }
#pragma unroll
  for (int i = 0; i < EACH; i++) c[blockIdx.y * size + mine.c + boxes[i].c] = sums[i];
}

// ---- Tiles: for small, skinny and batched matrices, and for integers ----

// A warp multiplies 8 M rows by 8 N columns, four terms of the sum at a time. Lane 4 g + t brings term t
// of the rows 8 i + g and of the columns 8 j + g / 2 + 4 (g % 2). It keeps the sums of those rows with
// the columns 8 j + t and 8 j + t + 4. That is the tensor cores' layout, with the columns renumbered.
// Its loads take runs of at least four elements whichever axis is innermost, so they need no staging.
template <class T, int M, int N> void accumulate(T (&sums)[M][N][2], const T (&a)[M], const T (&b)[N]) {
#pragma unroll
  for (int t = 0; t < 4; t++) {
    T rows[M];
#pragma unroll
    for (int i = 0; i < M; i++) rows[i] = shuffle(a[i], t, 4);
#pragma unroll
    for (int j = 0; j < 2 * N; j++) {
      T column = shuffle(b[j / 2], threadIdx.x % 4 * 8 + j % 2 * 4 + t);
#pragma unroll
      for (int i = 0; i < M; i++) sums[i][j / 2][j % 2] = multiply_add(rows[i], column, sums[i][j / 2][j % 2]);
    }
  }
}

#if __CUDA_ARCH__ >= 800
inline void mma(double& c0, double& c1, double a, double b) {
  asm volatile("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0,%1}, {%2}, {%3}, {%0,%1};"
               : "+d"(c0), "+d"(c1) : "d"(a), "d"(b));
}

inline void mma(double& c0, double& c1, double& c2, double& c3, double a0, double a1, double b) {
#if __CUDA_ARCH__ >= 900
  asm volatile("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
               : "+d"(c0), "+d"(c1), "+d"(c2), "+d"(c3) : "d"(a0), "d"(a1), "d"(b));
#else
  mma(c0, c1, a0, b), mma(c2, c3, a1, b);
#endif
}

template <int M, int N> void accumulate(double (&sums)[M][N][2], const double (&a)[M], const double (&b)[N]) {
#pragma unroll
  for (int j = 0; j < N; j++) {
#pragma unroll
    for (int i = 1; i < M; i += 2)
      mma(sums[i - 1][j][0], sums[i - 1][j][1], sums[i][j][0], sums[i][j][1], a[i - 1], a[i], b[j]);
    if (M % 2) mma(sums[M - 1][j][0], sums[M - 1][j][1], a[M - 1], b[j]);
  }
}

template <int M, int N>
void accumulate(complex128 (&sums)[M][N][2], const complex128 (&a)[M], const complex128 (&b)[N]) {
#pragma unroll
  for (int i = 0; i < M; i++) {
#pragma unroll
    for (int j = 0; j < N; j++) {
      complex128 &x = sums[i][j][0], &y = sums[i][j][1];
      mma(x.re, y.re, x.im, y.im, a[i].re, a[i].im, b[j].re);
      mma(x.re, y.re, x.im, y.im, -a[i].im, a[i].re, b[j].im);
    }
  }
}
#endif

// A block is (lane, tile, part of the sum). A tile's mark is its number within its matrix, by rows.
enum { TILE, ROW, COLUMN, TERM };

template <class T, int M, int N, class I, int DIGITS>
__global__ void __launch_bounds__(M * N == 1 ? 512 : 256)
    contract_tiles(const T* a, const T* b, T* c,
                   const __grid_constant__ Walk<I, DIGITS> walk, I m, I n, I k, I terms_each, I tiles, I size,
                   bool down_rows, bool conj_a, bool conj_b) {
  constexpr int BYTES = (M + N) * sizeof(T), AHEAD = BYTES <= 32 ? 8 : BYTES <= 48 ? 4 : 2;
  const int lane = threadIdx.x, g = lane / 4, t = lane % 4;
  const I number = I(blockIdx.x) * blockDim.y + threadIdx.y, across = (n + 8 * N - 1) / (8 * N);
  const Offsets<I> tile = walk.at(TILE, number);
  const I top = tile.mark / across * (8 * M), left = tile.mark % across * (8 * N);
  // Each lane works out one row, one column and one term for the whole warp.
  const Offsets<I> row = walk.at(ROW, min(top + lane, m - 1)), column = walk.at(COLUMN, min(left + lane, n - 1));
  I rows[M], columns[N];
  T sums[M][N][2];
#pragma unroll
  for (int i = 0; i < M; i++) rows[i] = tile.a + shuffle(row.a, 8 * i + g);
#pragma unroll
  for (int j = 0; j < N; j++) columns[j] = tile.b + shuffle(column.b, 8 * j + g / 2 + 4 * (g % 2));
#pragma unroll
  for (int e = 0; e < 2 * M * N; e++) sums[e / (2 * N)][e / 2 % N][e % 2] = T(0);

  await_earlier();
  const I start = (blockIdx.y * blockDim.z + threadIdx.z) * terms_each, stop = min(start + terms_each, k);
  for (I first = start; first < stop; first += 32) {
    const Offsets<I> term = walk.at(TERM, first + lane);
    const int count = min(stop - first, I(32));
#pragma unroll 1
    for (int done = 0; done < count; done += 4 * AHEAD) {
      T x[AHEAD][M], y[AHEAD][N];
#pragma unroll
      for (int s = 0; s < AHEAD; s++) {
        int mine = done + 4 * s + t;
        I at_a = shuffle(term.a, mine), at_b = shuffle(term.b, mine);
#pragma unroll
        for (int i = 0; i < M; i++) x[s][i] = mine < count ? a[rows[i] + at_a] : T(0);
#pragma unroll
        for (int j = 0; j < N; j++) y[s][j] = mine < count ? b[columns[j] + at_b] : T(0);
      }
#pragma unroll
      for (int s = 0; s < AHEAD; s++) {
#pragma unroll
        for (int i = 0; i < M; i++) x[s][i] = conj_if(conj_a, x[s][i]);
#pragma unroll
        for (int j = 0; j < N; j++) y[s][j] = conj_if(conj_b, y[s][j]);
        if (done + 4 * s < count) accumulate(sums, x[s], y[s]);
      }
    }
  }

  if (blockDim.z > 1) {  // then the block has one tile
    extern __shared__ Pack<int, 4> memory[];
    T* partial = reinterpret_cast<T*>(memory) + lane;
#pragma unroll
    for (int e = 0; e < 2 * M * N; e++)
      partial[(threadIdx.z * 2 * M * N + e) * 32] = sums[e / (2 * N)][e / 2 % N][e % 2];
    __syncthreads();
    if (threadIdx.z) return;
    for (int part = 1; part < blockDim.z; part++) {
#pragma unroll
      for (int e = 0; e < 2 * M * N; e++)
        sums[e / (2 * N)][e / 2 % N][e % 2] += partial[(part * 2 * M * N + e) * 32];
    }
  }
  if (number >= tiles) return;

  // Strips of the tile pass through shared memory, so that the lanes of a store follow the result's order.
  __shared__ T strips[4][8][8 * (M > N ? M : N) + 4];
  auto strip = strips[threadIdx.y];
  auto store = [&](int i, int j, T value) {
    I at = blockIdx.y * size + tile.c + shuffle(row.c, i) + shuffle(column.c, j);
    if (top + i < m && left + j < n) c[at] = value;
  };
  if (down_rows) {
#pragma unroll
    for (int j = 0; j < N; j++) {
      __syncwarp();
#pragma unroll
      for (int e = 0; e < 2 * M; e++) strip[t + e % 2 * 4][e / 2 * 8 + g] = sums[e / 2][j][e % 2];
      __syncwarp();
#pragma unroll
      for (int e = lane, s = 0; s < 2 * M; s++, e += 32)
        store(e % (8 * M), 8 * j + e / (8 * M), strip[e / (8 * M)][e % (8 * M)]);
    }
  } else {
#pragma unroll
    for (int i = 0; i < M; i++) {
      __syncwarp();
#pragma unroll
      for (int e = 0; e < 2 * N; e++) strip[g][4 * e + t] = sums[i][e / 2][e % 2];
      __syncwarp();
#pragma unroll
      for (int e = lane, s = 0; s < 2 * N; s++, e += 32)
        store(8 * i + e / (8 * N), e % (8 * N), strip[e / (8 * N)][e % (8 * N)]);
    }
  }
}

// ---- The second pass of a sliced sum. A block is (element, slice), with 256 threads. ----

template <class T> __global__ void add_slices(const T* slices, T* c, i64 size, int count) {
  __shared__ T partial[256];
  i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  T sum = T(0);
  await_earlier();
#pragma unroll 4
  for (int slice = threadIdx.y; slice < count && i < size; slice += blockDim.y) sum += slices[slice * size + i];
  T* mine = partial + threadIdx.y * blockDim.x + threadIdx.x;
  for (int half = blockDim.y / 2; half; half /= 2) {
    if (threadIdx.y / half == 1) *mine = sum;
    __syncthreads();
    if (threadIdx.y < half) sum += mine[half * blockDim.x];
  }
  if (threadIdx.y == 0 && i < size) c[i] = sum;
}
