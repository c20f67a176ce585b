using namespace pb;

// Copies many matrices of `rows` rows side by side, one for each blockIdx.y, in units of U.
template <class U, class I, int PARTS>
__global__ void concatenate(const __grid_constant__ Array<const U*, PARTS> parts, U* result,
                            const __grid_constant__ Array<i64, PARTS + 1> starts, I rows, I total) {
  const U* part = parts.v[blockIdx.y];
  const I start = starts.v[blockIdx.y], width = starts.v[blockIdx.y + 1] - start;
  for (i64 i = thread_index(); i < rows * width; i += thread_count()) {
    I row = rows == 1 ? 0 : I(i) / width;
    result[row * (total - width) + start + I(i)] = part[i];
  }
}
