using namespace pb;

// Copies half spectra of shape (batch, planes, rows, size / 2 + 1). The first column, and the last if `size`
// is even, mirror onto themselves; they are replaced by their Hermitian part, which cuFFT takes for granted.
template <class T, class I> __global__ void hermitian_copy(const T* x, T* y, I count, I planes, I rows, I size) {
  I columns = size / 2 + 1;
  for (i64 next = thread_index(); next < count; next += thread_count()) {
    I i = next, line = i / columns, column = i % columns;
    T z = x[i];
    if (column == 0 || 2 * column == size) {
      I row = line % rows, plane = line / rows % planes;
      I mirror = line - plane * rows - row + (planes - plane) % planes * rows + (rows - row) % rows;
      z = mirror == line ? T(z.re) : z * Real<T>(0.5) + conj(x[mirror * columns + column]) * Real<T>(0.5);
    }
    y[i] = z;
  }
}
