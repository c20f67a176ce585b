// Reduces x[a, i, b, j] over a and b, into y[chunk, i, j]. `terms` counts (a, b), `run` is the length of b,
// `outputs` counts (i, j), and `inner` is the length of j. `lanes` threads share an output in each chunk.
template <class Op, class Wide, class T, class Y>
__global__ void __launch_bounds__(256)
    reduce_axes(const T* __restrict__ x, Y* __restrict__ y, unsigned outputs, unsigned terms, unsigned run,
                unsigned inner, unsigned chunks, unsigned lanes) {
  __shared__ Wide shares[256];
  const unsigned width = 256 / lanes, tiles = (outputs + width - 1) / width;
  // Neighbouring threads read neighbouring elements.
  const unsigned lane = inner == 1 ? threadIdx.x % lanes : threadIdx.x / width;
  const unsigned slot = inner == 1 ? threadIdx.x / lanes : threadIdx.x % width;
  const unsigned next_lane = inner == 1 ? 1 : width;
  for (unsigned job = blockIdx.x; job < tiles * chunks; job += gridDim.x) {
    const unsigned chunk = job / tiles, output = job % tiles * width + slot;
    Wide share = Op::template identity<Wide>();
    if (output < outputs) {
      const T* first = x + output / inner * run * inner + output % inner;
      if (run == terms) {
#pragma unroll 4
        for (unsigned t = chunk * lanes + lane; t < terms; t += chunks * lanes)
          share = Op()(share, Wide(first[t * inner]));
      } else {
#pragma unroll 4
        for (unsigned t = chunk * lanes + lane; t < terms; t += chunks * lanes)
          share = Op()(share, Wide(first[t / run * outputs * run + t % run * inner]));
      }
    }
    shares[threadIdx.x] = share;
    for (unsigned half = lanes / 2; half; half /= 2) {
      __syncthreads();
      if (lane < half) shares[threadIdx.x] = share = Op()(share, shares[threadIdx.x + half * next_lane]);
    }
    if (lane == 0 && output < outputs) y[chunk * outputs + output] = Y(share);
    __syncthreads();
  }
}
