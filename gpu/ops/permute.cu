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
// so each thread keeps its own in registers, and the rank costs nothing per element. A move takes a word of
// several elements; those of a word of y lie `lane_step` apart in shared memory.
template <class T, class Word, int EACH, class I, int DIGITS>
__global__ void __launch_bounds__(1024)
    permute_boxes(const T* __restrict__ x, T* __restrict__ y, const Move<I>* __restrict__ table,
                  const __grid_constant__ Walk<I, DIGITS> walk, I boxes, int turns, int lane_step) {
  constexpr int LANES = sizeof(Word) / sizeof(T);
  extern __shared__ Pack<int, 4> memory[];
  T* staged = reinterpret_cast<T*>(memory);
  Move<I> moves[EACH];
  Word words[EACH];
#pragma unroll
  for (int i = 0; i < EACH; i++) moves[i] = table[i * blockDim.x + threadIdx.x];
  // A box for each lane. Neighbouring boxes share cache lines, so they go to blocks that run together.
  const Offsets<I> corners = walk.at(0, blockIdx.x + I(threadIdx.x % 32 % turns) * gridDim.x);
  auto load = [&](int turn) {
    I from = shuffle(corners.a, turn);
#pragma unroll
    for (int i = 0; i < EACH; i++) words[i] = *(const Word*)(x + (from + moves[i].from));
  };
  turns -= blockIdx.x + I(turns - 1) * gridDim.x >= boxes;
  load(0);
  for (int turn = 0; turn < turns; turn++) {
    I to = shuffle(corners.b, turn);
    __syncthreads();  // the previous box may still be leaving
#pragma unroll
    for (int i = 0; i < EACH; i++) *(Word*)(staged + moves[i].slot_in) = words[i];
    if (turn + 1 < turns) load(turn + 1);  // in flight while this box leaves
    __syncthreads();
#pragma unroll
    for (int i = 0; i < EACH; i++) {
      Pack<T, LANES> word;
#pragma unroll
      for (int j = 0; j < LANES; j++) word.v[j] = staged[moves[i].slot_out + j * lane_step];
      *(Pack<T, LANES>*)(y + (to + moves[i].to)) = word;
    }
  }
}
