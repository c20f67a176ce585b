using namespace pb;

// The dense copy of a window of up to four axes. Sizes and strides count elements.
template <class T>
__global__ void copy_window(const T* __restrict__ x, T* __restrict__ y, unsigned size, unsigned n1,
                            unsigned n2, unsigned n3, i64 s0, i64 s1, i64 s2, i64 s3) {
  for (unsigned i = thread_index(); i < size; i += thread_count()) {
    unsigned i2 = i / n3, i1 = i2 / n2, i0 = i1 / n1;
    y[i] = x[i0 * s0 + i1 % n1 * s1 + i2 % n2 * s2 + i % n3 * s3];
  }
}

// y[a, j, b] = x[a, index[j], b], with the index clamped into the axis of `length`.
template <class T>
__global__ void take(const T* __restrict__ x, const i64* __restrict__ index, T* __restrict__ y, unsigned size,
                     unsigned count, i64 length, unsigned width) {
  for (unsigned i = thread_index(); i < size; i += thread_count()) {
    unsigned row = i / width;
    i64 j = min(max(index[row % count], 0ll), length - 1);
    y[i] = x[(row / count * length + j) * width + i % width];
  }
}
