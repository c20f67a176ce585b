using namespace pb;

// best[s, i, j] = max over k of a[s, i, k] + b[s, k, j]. Each block works through square tiles of the result.
template <class T, int TILE>
__global__ void maxplus(const T* a, const T* b, T* best, i64* winner, i64 stacks, i64 m, i64 depth, i64 n) {
  __shared__ T left[TILE][TILE + 1], right[TILE][TILE];
  const int x = threadIdx.x, y = threadIdx.y;
  const i64 down = (m + TILE - 1) / TILE, across = (n + TILE - 1) / TILE;
  for (i64 tile = blockIdx.x; tile < stacks * down * across; tile += gridDim.x) {
    const i64 s = tile / (down * across), i = tile / across % down * TILE + y, j = tile % across * TILE + x;
    T top = -infinity<T>();
    i64 at = 0;
    for (i64 first = 0; first < depth; first += TILE) {
      if (i < m && first + x < depth) left[y][x] = a[(s * m + i) * depth + first + x];
      if (j < n && first + y < depth) right[y][x] = b[(s * depth + first + y) * n + j];
      __syncthreads();
      for (int k = 0; k < TILE && first + k < depth; ++k) {
        const T sum = left[y][k] + right[k][x];
        if (!(sum <= top) && top == top) top = sum, at = first + k;  // the first NaN wins
      }
      __syncthreads();
    }
    if (i < m && j < n) best[(s * m + i) * n + j] = top, winner[(s * m + i) * n + j] = at;
  }
}
