// Axis permutations. T is any type of the element's size. Offsets a are in x, and b in y.

// For tensors that are too small to fill the device with boxes.
template <class T, class I, int DIGITS>
__global__ void permute_elements(const T* __restrict__ x, T* __restrict__ y,
                                 const __grid_constant__ Walk<I, DIGITS> walk, I size) {
  I i = I(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i < size) y[i] = x[walk.at(0, i).a];
}

// The i-th element that a box reads, and the i-th that it writes, with their slots in shared memory.
template <class I> struct alignas(16) Move { I from, to, slot_in, slot_out; };

// A block reads a box in the order of x and writes it in the order of y. All boxes have the same moves,
// so each thread keeps its own in registers, and the rank costs nothing per element.
template <class T, int EACH, class I, int DIGITS>
__global__ void __launch_bounds__(256)
    permute_boxes(const T* __restrict__ x, T* __restrict__ y, const Move<I>* __restrict__ table,
                  const __grid_constant__ Walk<I, DIGITS> walk, I boxes) {
  extern __shared__ Pack<int, 4> memory[];
  T* staged = reinterpret_cast<T*>(memory);
  Move<I> moves[EACH];
  T values[EACH];
#pragma unroll
  for (int i = 0; i < EACH; i++) moves[i] = table[i * blockDim.x + threadIdx.x];
  for (I box = blockIdx.x; box < boxes; box += gridDim.x) {
    Offsets<I> corner = walk.at(0, box);
#pragma unroll
    for (int i = 0; i < EACH; i++) values[i] = x[corner.a + moves[i].from];
    __syncthreads();  // the previous box may still be leaving
#pragma unroll
    for (int i = 0; i < EACH; i++) staged[moves[i].slot_in] = values[i];
    __syncthreads();
#pragma unroll
    for (int i = 0; i < EACH; i++) y[corner.b + moves[i].to] = staged[moves[i].slot_out];
  }
}
