using namespace pb;

// A copy of row `step + lag` of a stacked array to a fixed place, or the other way if `lag` is -1.
struct Row {
  i64 nbytes, lag;
};

template <class Word> void copy_words(char* to, const char* from, i64 nbytes) {
  for (i64 i = thread_index(); i < nbytes / i64(sizeof(Word)); i += thread_count())
    reinterpret_cast<Word*>(to)[i] = reinterpret_cast<const Word*>(from)[i];
}

inline void copy_bytes(char* to, const char* from, i64 nbytes) {
  if (nbytes % 16 == 0) copy_words<int4>(to, from, nbytes);
  else if (nbytes % 4 == 0) copy_words<int>(to, from, nbytes);
  else copy_words<char>(to, from, nbytes);
}

// Between two steps of a scan, stores the outputs of the last and loads the inputs of the next.
// `addresses` has each row's stacked array and then its place. A replayed graph counts in `base`.
template <int N>
__global__ void exchange_rows(const __grid_constant__ Array<char*, 2 * N> addresses,
                              const __grid_constant__ Array<Row, N> rows, const i64* base, i64 step, i64 length,
                              bool reverse) {
  await_earlier();
  Row row = rows.v[blockIdx.y];
  step += row.lag + (base ? *base : 0);
  if (step < 0 || step >= length) return;
  char* stacked = addresses.v[2 * blockIdx.y] + (reverse ? length - 1 - step : step) * row.nbytes;
  char* place = addresses.v[2 * blockIdx.y + 1];
  copy_bytes(row.lag ? stacked : place, row.lag ? place : stacked, row.nbytes);
}

__global__ void advance(i64* base, i64 steps) {
  await_earlier();
  *base += steps;
}

// The driver provides it, from 12.4 on. Kernels that older drivers load leave STEERS false.
extern "C" __device__ __attribute__((cudart_builtin)) void cudaGraphSetConditional(u64 condition, unsigned value);

// `addresses` has each carry's place and then that of its next value. Outside a graph, `condition` is 0.
template <int N, bool STEERS>
__global__ void end_turn(const __grid_constant__ Array<char*, 2 * N> addresses,
                         const __grid_constant__ Array<i64, N> sizes, const bool* goes_on, u64 condition,
                         void* status) {
  await_earlier();
  if constexpr (STEERS) {
    if (condition && thread_index() == 0 && blockIdx.y == 0)
      cudaGraphSetConditional(condition, *goes_on && !pb_must_stop(status));
  }
  copy_bytes(addresses.v[2 * blockIdx.y], addresses.v[2 * blockIdx.y + 1], sizes.v[blockIdx.y]);
}

template <bool STEERS> __global__ void choose(const bool* predicate, u64 if_false, u64 if_true) {
  cudaGraphSetConditional(if_false, !*predicate);
  cudaGraphSetConditional(if_true, *predicate);
}
