// From (outer, length, inner) to (outer, groups, inner): a thread multiplies every `groups`-th factor of a line,
// so neighbours read neighbouring memory. With the exponent kept apart, the order does not matter.
template <class W, class From, class To>
__global__ __launch_bounds__(256) void multiply(const From* __restrict__ x, To* __restrict__ y, i64 threads,
                                                i64 line, i64 width) {  // length * inner, and groups * inner
  using M = Product<W>;
  constexpr int AHEAD = sizeof(From) == 4 ? 32 : sizeof(From) <= 16 ? 16 : 8;
  const i64 id = thread_index();
  if (id >= threads) return;
  const i64 first = id % width;
  x += id / width * line + first;
  M total = M::identity();
  for (int left = (line - first + width - 1) / width; left > 0; left -= AHEAD) {
    From factors[AHEAD];
#pragma unroll
    for (int j = 0; j < AHEAD; ++j, x += width) {
      if constexpr (sizeof(From) > sizeof(W)) factors[j] = j < left ? *x : M::identity();
      else factors[j] = j < left ? *x : From(1);
    }
#pragma unroll
    for (int j = 0; j < AHEAD; ++j) {
      if (is_complex<W> && j >= left) break;  // an infinite part times 1 + 0i is NaN
      if constexpr (sizeof(From) > sizeof(W)) total = total.then(factors[j]);
      else if constexpr (sizeof(From) > 4) total = total.then(M::load(factors, factors, j));
      else if (j % 4 == 0)  // four floats are within 2^600 of 1
        total = total.then({W(factors[j]) * W(factors[j + 1]) * (W(factors[j + 2]) * W(factors[j + 3])), 0});
    }
  }
  if constexpr (sizeof(To) > sizeof(W)) y[id] = total;
  else y[id] = To(total.value());
}
