// A batch of small matrix products with any strides. It is never the fastest, but takes no time to plan.
using namespace pb;

struct Loop { int size, a, b, c; };
struct Loops { Loop columns, rows, batch, terms; };

// `lanes` neighbouring threads, a power of two up to 32, share the sum for one element of the result.
template <class T>
__global__ void small_product(const T* __restrict__ a, const T* __restrict__ b, T* __restrict__ c, Loops loops,
                              unsigned lanes, bool conj_a, bool conj_b) {
  const auto [columns, rows, batch, terms] = loops;
  const unsigned thread = thread_index(), lane = thread % lanes, element = thread / lanes;
  const unsigned j = element % columns.size, i = element / columns.size % rows.size;
  const unsigned matrix = element / columns.size / rows.size;
  a += matrix * batch.a + i * rows.a + j * columns.a, b += matrix * batch.b + i * rows.b + j * columns.b;
  T sum = T(0);
#pragma unroll 4
  for (int k = lane; k < (matrix < batch.size ? terms.size : 0); k += lanes) {
    const T x = a[k * terms.a], y = b[k * terms.b];
    sum = multiply_add(conj_a ? conj(x) : x, conj_b ? conj(y) : y, sum);
  }
  sum = warp_sum(sum, lanes);
  if (lane == 0 && matrix < batch.size) c[matrix * batch.c + i * rows.c + j * columns.c] = sum;
}
