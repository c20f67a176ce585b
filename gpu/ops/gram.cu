// (weights * (matrix @ vector)) @ matrix, with the matrix read once.
//
// A cluster of BLOCKS blocks takes a row at a time, and each thread keeps EACH packs of its columns. The row
// waits in registers while the blocks add up its product with the vector, through each other's shared
// memory. Each cluster writes its own sums of the columns, and add_slices follows.
using namespace pb;

constexpr int THREADS = 512, WARPS = THREADS / 32;

template <int BLOCKS> struct Cluster {
#if __CUDA_ARCH__ >= 900
  template <class T> static T* in_block(T* shared, unsigned block) {
    T* there;
    asm("mapa.u64 %0, %1, %2;" : "=l"(there) : "l"(shared), "r"(block));
    return there;
  }
  static void arrive() { asm volatile("barrier.cluster.arrive.aligned;" ::: "memory"); }
  static void wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }
#else
  template <class T> static T* in_block(T* shared, unsigned) { return shared; }
  static void arrive() { __trap(); }
  static void wait() {}
#endif
};

template <> struct Cluster<1> {
  template <class T> static T* in_block(T* shared, unsigned) { return shared; }
  static void arrive() {}
  static void wait() { __syncthreads(); }
};

// A load whose line is the first to leave the caches. Then the rows that are loaded otherwise are still
// there when an iterative solver comes back for them.
template <class P> P streamed(const P* place) {
  if constexpr (sizeof(P) == 16) return bitcast<P>(__ldcs(reinterpret_cast<const int4*>(place)));
  else if constexpr (sizeof(P) == 8) return bitcast<P>(__ldcs(reinterpret_cast<const i64*>(place)));
  else return bitcast<P>(__ldcs(reinterpret_cast<const int*>(place)));
}

#if __CUDA_ARCH__ >= 900
#define CLUSTER_OF(blocks) __attribute__((cluster_dims(blocks, 1, 1)))
#else
#define CLUSTER_OF(blocks)
#endif

template <class T, int PACK, int EACH, int BLOCKS>
__global__ void __launch_bounds__(THREADS, 1) CLUSTER_OF(BLOCKS)
    gram_product(const T* __restrict__ matrix, const T* __restrict__ vector, const T* __restrict__ weights,
                 T* __restrict__ slices, int rows, int packs, bool conj_first, bool conj_second, int cached_rows) {
  using Columns = Pack<T, PACK>;
  using Team = Cluster<BLOCKS>;
  extern __shared__ Pack<int, 4> memory[];
  __shared__ T partial[2][BLOCKS * WARPS];  // for even and odd turns, so that one barrier a row is enough
  const int lane = threadIdx.x % 32, rank = blockIdx.x % BLOCKS, clusters = gridDim.x / BLOCKS;
  const int first = rank * THREADS + threadIdx.x;
  const auto has = [&](int i) { return first + i * BLOCKS * THREADS < packs; };
  const auto at = [&](const T* base, i64 row, int i) {
    return reinterpret_cast<const Columns*>(base) + row * packs + first + i * BLOCKS * THREADS;
  };
  const auto load = [&](Columns (&into)[EACH], int row) {
    if (row >= rows) return;
#pragma unroll
    for (int i = 0; i < EACH; i++)
      if (has(i)) into[i] = row < cached_rows ? *at(matrix, row, i) : streamed(at(matrix, row, i));
  };

  Columns* factors = reinterpret_cast<Columns*>(memory) + threadIdx.x;
  Columns sums[EACH] = {}, rows_held[2][EACH] = {};
#pragma unroll
  for (int i = 0; i < EACH; i++) factors[i * THREADS] = has(i) ? *at(vector, 0, i) : Columns{};
  int row = blockIdx.x / BLOCKS;
  load(rows_held[0], row);
  Team::arrive(), Team::wait();  // a block's shared memory exists only once it has started

  while (row < rows) {
#pragma unroll
    for (int turn = 0; turn < 2; turn++) {
      if (row >= rows) break;
      const Columns (&now)[EACH] = rows_held[turn];
      T product = T(0);
#pragma unroll
      for (int i = 0; i < EACH; i++) {
        const Columns factor = factors[i * THREADS];
#pragma unroll
        for (int j = 0; j < PACK; j++)
          product = multiply_add(conj_first ? conj(now[i].v[j]) : now[i].v[j], factor.v[j], product);
      }
      product = warp_sum(product);
      if (lane < BLOCKS) *Team::in_block(&partial[turn][rank * WARPS + threadIdx.x / 32], lane) = product;
      Team::arrive();
      const T weight = weights ? weights[row] : T(0);
      load(rows_held[1 - turn], row += clusters);
      Team::wait();
      product = T(0);
#pragma unroll
      for (int i = 0; i < BLOCKS * WARPS; i += 32)
        if (i + lane < BLOCKS * WARPS) product += partial[turn][i + lane];
      product = warp_sum(product);
      if (weights) product = weight * product;
#pragma unroll
      for (int i = 0; i < EACH; i++) {
#pragma unroll
        for (int j = 0; j < PACK; j++)
          sums[i].v[j] = multiply_add(conj_second ? conj(now[i].v[j]) : now[i].v[j], product, sums[i].v[j]);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < EACH; i++)
    if (has(i)) *const_cast<Columns*>(at(slices, blockIdx.x / BLOCKS, i)) = sums[i];
}
