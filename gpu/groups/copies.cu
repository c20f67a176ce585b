// Copies a box of elements between strided views, in the order of the target.
template <class T, int EACH, class I, int DIGITS>
__global__ void copy_piece(const T* __restrict__ source, T* __restrict__ target, i64 start,
                           const __grid_constant__ Walk<I, DIGITS> walk, I size, bool flip_real, bool flip_imag,
                           bool adds_zero) {
  const I first = I(blockIdx.x) * EACH * blockDim.x + threadIdx.x;
  T values[EACH];
  I places[EACH];
#pragma unroll
  for (int e = 0; e < EACH; e++) {
    if (I i = first + e * blockDim.x; i < size) {
      const Offsets<I> at = walk.at(0, i);
      values[e] = source[start + (sizeof(I) == 4 ? i64(int(at.a)) : i64(at.a))];  // a stride may be negative
      places[e] = at.b;
    }
  }
#pragma unroll
  for (int e = 0; e < EACH; e++) {
    if (first + e * blockDim.x >= size) break;
    T x = flip_real ? -values[e] : values[e];
    if (flip_real != flip_imag) x = conj(x);
    target[places[e]] = adds_zero ? x + T(0) : x;
  }
}
