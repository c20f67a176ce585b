// (weights * (matrix @ vector)) @ matrix, with the matrix read once. It needs sm_90.
//
// A cluster of BLOCKS blocks takes a row at a time, and each thread keeps EACH packs of its columns. The row
// waits in registers while the warps add up its product with the vector, through each other's shared
// memory. Each cluster writes its own sums of the columns, and add_slices follows.
using namespace pb;

constexpr int THREADS = 512, WARPS = THREADS / 32;

#if __CUDA_ARCH__ >= 900
#define CLUSTER_OF(blocks) __attribute__((cluster_dims(blocks, 1, 1)))
#define ON_CLUSTERS(...) asm volatile(__VA_ARGS__)
#else  // it compiles there, and is never launched
#define CLUSTER_OF(blocks)
#define ON_CLUSTERS(...) __trap()
#endif

// Where the warps of a cluster leave one number each, in every block. Its barrier opens when all their bytes
// have come. The cluster's own barrier would cost each warp a fence, and so a tenth of the kernel's time.
template <class T, int BLOCKS> struct Mailbox {
  T slots[BLOCKS * WARPS];
  u64 barrier;

  static unsigned place(const void* shared) { return __cvta_generic_to_shared(shared); }
  static unsigned place(const void* shared, unsigned block) {
    unsigned there = 0;
    ON_CLUSTERS("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(there) : "r"(place(shared)), "r"(block));
    return there;
  }
  void open() {
    ON_CLUSTERS("mbarrier.init.shared::cta.b64 [%0], 1; fence.mbarrier_init.release.cluster;"
                ::"r"(place(&barrier)) : "memory");
  }
  void send(T value, unsigned rank) {
    const unsigned block = threadIdx.x % 32;
    if (threadIdx.x == 0)
      ON_CLUSTERS("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                  ::"r"(place(&barrier)), "r"(unsigned(sizeof slots)) : "memory");
    if (block >= BLOCKS) return;
    const unsigned slot = place(slots + rank * WARPS + threadIdx.x / 32, block), signal = place(&barrier, block);
    if constexpr (sizeof(T) == 4) {
      ON_CLUSTERS("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];"
                  ::"r"(slot), "r"(bitcast<int>(value)), "r"(signal) : "memory");
    } else {
      const auto words = bitcast<Pack<i64, sizeof(T) / 8>>(value);
#pragma unroll
      for (int i = 0; i < sizeof(T) / 8; i++)
        ON_CLUSTERS("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b64 [%0], %1, [%2];"
                    ::"r"(slot + 8 * i), "l"(words.v[i]), "r"(signal) : "memory");
    }
  }
  void wait(unsigned parity) {
    for (unsigned done = 0; !done;)
      ON_CLUSTERS("{.reg .pred p; mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%1], %2;"
                  "selp.u32 %0, 1, 0, p;}" : "=r"(done) : "r"(place(&barrier)), "r"(parity) : "memory");
  }
  static void meet() { ON_CLUSTERS("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }
};

template <class T> struct Mailbox<T, 1> {
  T slots[WARPS];

  void open() {}
  void send(T value, unsigned) {
    if (threadIdx.x % 32 == 0) slots[threadIdx.x / 32] = value;
  }
  void wait(unsigned) { __syncthreads(); }
  static void meet() {}
};

template <class T, int PACK, int EACH, int BLOCKS>
__global__ void __launch_bounds__(THREADS, 1) CLUSTER_OF(BLOCKS)
    gram_product(const T* __restrict__ matrix, const T* __restrict__ vector, const T* __restrict__ weights,
                 T* __restrict__ slices, int rows, int packs, bool conj_first, bool conj_second) {
  using Columns = Pack<T, PACK>;
  extern __shared__ Pack<int, 4> memory[];
  __shared__ Mailbox<T, BLOCKS> boxes[2];  // taken in turn, since a warp may be one row ahead of another
  const int lane = threadIdx.x % 32, rank = blockIdx.x % BLOCKS, clusters = gridDim.x / BLOCKS;
  const int first = rank * THREADS + threadIdx.x;
  const auto has = [&](int i) { return first + i * BLOCKS * THREADS < packs; };
  const auto at = [&](i64 row, int i) { return row * packs + first + i * BLOCKS * THREADS; };
  const auto load = [&](Columns (&into)[EACH], int row) {
    if (row >= rows) return;
#pragma unroll
    for (int i = 0; i < EACH; i++)
      if (has(i)) into[i] = reinterpret_cast<const Columns*>(matrix)[at(row, i)];
  };

  Columns* factors = reinterpret_cast<Columns*>(memory) + threadIdx.x;
  Columns sums[EACH] = {}, rows_held[2][EACH] = {};
#pragma unroll
  for (int i = 0; i < EACH; i++)
    factors[i * THREADS] = has(i) ? reinterpret_cast<const Columns*>(vector)[at(0, i)] : Columns{};
  if (threadIdx.x < 2) boxes[threadIdx.x].open();
  int row = blockIdx.x / BLOCKS;
  load(rows_held[0], row);
  boxes->meet();  // a block's mailboxes exist only once it has started

  for (unsigned parity = 0; row < rows; parity ^= 1) {
#pragma unroll
    for (int turn = 0; turn < 2; turn++) {
      if (row >= rows) break;
      const Columns (&now)[EACH] = rows_held[turn];
      const T weight = weights ? weights[row] : T(0);
      T product = T(0);
#pragma unroll
      for (int i = 0; i < EACH; i++) {
        const Columns factor = factors[i * THREADS];
#pragma unroll
        for (int j = 0; j < PACK; j++)
          product = multiply_add(conj_first ? conj(now[i].v[j]) : now[i].v[j], factor.v[j], product);
      }
      boxes[turn].send(warp_sum(product), rank);
      load(rows_held[1 - turn], row += clusters);
      boxes[turn].wait(parity);
      product = T(0);
#pragma unroll
      for (int i = 0; i < BLOCKS * WARPS; i += 32)
        if (i + lane < BLOCKS * WARPS) product += boxes[turn].slots[i + lane];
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
    if (has(i)) reinterpret_cast<Columns*>(slices)[at(blockIdx.x / BLOCKS, i)] = sums[i];
  boxes->meet();  // and only until it ends
}
