// What the linalg kernels share: views of matrices, teams of threads, and scaling.
using namespace pb;

// ---- Views (the host side is matrices.py) ----

template <class T> struct Matrix {
  T* data;
  i64 row_step, column_step;
  int rows, columns, conjugated;

  T& at(i64 i, i64 j) const { return data[i * row_step + j * column_step]; }
  T get(i64 i, i64 j) const { return conjugated ? conj(at(i, j)) : at(i, j); }
  void set(i64 i, i64 j, T x) const { at(i, j) = conjugated ? conj(x) : x; }
  bool row_major() const { return column_step == 1; }
  Matrix from(int i, int j) const {
    return {&at(i, j), row_step, column_step, rows - i, columns - j, conjugated};
  }
};

template <class T> struct Matrices {
  Matrix<T> first;
  i64 stride, count;

  Matrix<T> operator[](i64 index) const {
    Matrix<T> one = first;
    one.data += index * stride;
    return one;
  }
};

// ---- Numbers ----

template <class T> constexpr bool is_single = sizeof(Real<T>) == 4;
template <class T> constexpr Real<T> epsilon = is_single<T> ? 0x1p-23 : 0x1p-52;
template <class T> constexpr Real<T> smallest_normal = is_single<T> ? 0x1p-126 : 0x1p-1022;

// The size by which LAPACK compares pivots. NaN counts as infinite, so that a search always ends in range.
template <class T> Real<T> pivot_size(T x) {
  Real<T> size = fabs(real(x)) + fabs(imag(x));
  return size == size ? size : infinity<Real<T>>();
}

// The larger of |re| and |im|; infinite for NaN.
template <class T> Real<T> largest_part(T x) {
  return x == x ? fmax(fabs(real(x)), fabs(imag(x))) : infinity<Real<T>>();
}

// x * 2^exponent, where the factor itself may be out of range.
template <class T> T scaled(T x, int exponent) {
  auto power = [](int e) -> Real<T> {
    if constexpr (is_single<T>) return __int_as_float((e + 127) << 23);
    else return __longlong_as_double(i64(e + 1023) << 52);
  };
  return x * power(exponent / 2) * power(exponent - exponent / 2);
}

// The exponent that scales `largest` into [1, 2), or 0 if none does.
template <class R> int unit_exponent(R largest) { return largest > 0 && isfinite(largest) ? -ilogb(largest) : 0; }

// x, moved by about a unit in its last place, in a way that looks random and depends on (i, j) alone.
//
// When reflections reduce a matrix with equal entries, the rounding errors are equal too. They are again a matrix
// of low rank, so what is left shrinks by a factor of epsilon at each step, until its squares underflow. cuSOLVER
// does not scale them, and its reflections are then not unitary. Unequal errors have full rank, and stay put.
template <class T> T dithered(T x, unsigned i, unsigned j) {
  unsigned bits = i * 0x9e3779b1u + j;
  for (int round = 0; round < 3; ++round) bits = (bits ^ bits >> 15) * 0x2c1b3c6du;
  return x + x * (epsilon<T> * Real<T>(int(bits)) * Real<T>(0x1p-31));
}

// On strongly graded matrices, cuSOLVER's Hermitian eigensolvers can return vectors that are far from
// orthogonal, and report success. So their input is scaled to about 2^LIFT, a small shift of its diagonal
// levels the grading, and entries below the rounding of that shift are dropped.
constexpr int LIFT = 16;
template <class T> constexpr Real<T> diagonal_shift = (is_single<T> ? 0x1p-12 : 0x1p-60) * (1 << LIFT);
template <class T> T levelled(T x, bool on_diagonal) {
  if (on_diagonal) return x + T(diagonal_shift<T>);
  return largest_part(x) < diagonal_shift<T> * epsilon<T> ? T(0) : x;
}

// Divides by multiplying, even by a number so small or large that its reciprocal is out of range.
template <class T> struct Divisor {
  Real<T> boost;
  T inverse;

  explicit Divisor(T d) {
    Real<T> size = pivot_size(d), least = 2 * smallest_normal<T>;
    boost = size < least ? 4 / epsilon<T> : size > 1 / least ? Real<T>(1) / 16 : 1;
    inverse = T(1) / (d * boost);
  }
  T operator()(T x) const { return x * inverse * boost; }
};

template <class T> void exchange(T& a, T& b) {
  T held = a;
  a = b;
  b = held;
}

// ---- Teams ----

extern __shared__ __align__(16) char dynamic_shared[];

// A size with a tag. The best is the largest, and of those the one with the lowest tag.
template <class R> struct Candidate {
  R size;
  int tag;

  friend Candidate shuffle_xor(Candidate c, int mask) {
    return {pb::shuffle_xor(c.size, mask), pb::shuffle_xor(c.tag, mask)};
  }
  static Candidate none() { return {R(-1), 0x7fffffff}; }
  static Candidate better(Candidate a, Candidate b) {
    return a.size > b.size || (a.size == b.size && a.tag < b.tag) ? a : b;
  }
};

// The threads that work on one item, a power of two of them. A block is one team, or one warp of several.
// All of a block's teams must take the same path, so spare ones repeat the last item.
struct Team {
  int size, rank, slot;
  i64 item;

  Team(int size, i64 items) : size(size), rank(threadIdx.x % size), slot(size < 32 ? threadIdx.x / size : 0) {
    item = min(i64(blockIdx.x) * (size < 32 ? 32 / size : 1) + slot, items - 1);
  }
  Team() : size(blockDim.x), rank(threadIdx.x), slot(0), item(blockIdx.x) {}

  // This team's part of the dynamic shared memory, if each has `count` values.
  template <class T> T* shared(int count) const { return reinterpret_cast<T*>(dynamic_shared) + slot * count; }

  template <class T, class Combine> T reduce(T x, Combine combine, T identity) const {
    return size <= 32 ? warp_reduce(x, combine, size) : block_reduce(x, combine, identity);
  }
  template <class T> T sum(T x) const { return reduce(x, [](T a, T b) { return a + b; }, T(0)); }
  template <class R> R max(R x) const { return reduce(x, [](R a, R b) { return fmax(a, b); }, R(0)); }
  template <class R> Candidate<R> best(Candidate<R> c) const {
    return reduce(c, [](Candidate<R> a, Candidate<R> b) { return a.better(a, b); }, c.none());
  }
  void sync() const { __syncthreads(); }
};

// One thread, or one warp, as a group that may take a path of its own.
template <int Size> struct Lanes {
  static constexpr int size = Size;
  int rank = threadIdx.x % Size;

  template <class T> T sum(T x) const { return warp_sum(x, Size); }
  template <class R> R max(R x) const { return warp_max(x, Size); }
  void sync() const {
    if (Size > 1) __syncwarp();
  }
};

// Shares out the calls `visit(i)` for i in a range. Each i goes to the same thread, whatever the range.
template <class Group> int first_index(const Group& group, int start) {
  return start + ((group.rank - start) & (group.size - 1));
}
template <class Group, class Visit> void for_range(const Group& group, int start, int stop, Visit visit) {
#pragma unroll 1
  for (int i = first_index(group, start); i < stop; i += group.size) visit(i);
}

// Shares out the calls `visit(i, j)` for the entries of a small matrix, in the order of its memory.
template <class T, class Visit> void for_entries(const Team& team, const Matrix<T>& a, Visit visit) {
  bool by_rows = a.row_major();
  unsigned inner = by_rows ? a.columns : a.rows;
#pragma unroll 1
  for (int e = team.rank; e < a.rows * a.columns; e += team.size) {
    int line = e / inner, place = e % inner;
    visit(by_rows ? line : place, by_rows ? place : line);
  }
}

// `Threads` threads copy the N by N corner of `a`, padded with zeros, to a tile whose rows are N + 1 apart.
template <int N, int Threads, class T> void load_tile(int rank, const Matrix<T>& a, T* tile) {
  constexpr int each = N * N / Threads, in_flight = each < 16 ? each : 16;
  bool by_rows = a.row_major();
  int lines = by_rows ? a.rows : a.columns, length = by_rows ? a.columns : a.rows;
  i64 pitch = by_rows ? a.row_step : a.column_step;
#pragma unroll 1
  for (int start = 0; start < each; start += in_flight) {
    T values[in_flight];
#pragma unroll
    for (int e = 0; e < in_flight; ++e) {
      unsigned at = (start + e) * Threads + rank;
      int line = at / N, place = at % N;
      values[e] = line < lines && place < length ? a.data[line * pitch + place] : T(0);
    }
#pragma unroll
    for (int e = 0; e < in_flight; ++e) {
      unsigned at = (start + e) * Threads + rank;
      int line = at / N, place = at % N;
      tile[by_rows ? line * (N + 1) + place : place * (N + 1) + line] = a.conjugated ? conj(values[e]) : values[e];
    }
  }
}

// ---- Chains: blocks that wait for each other within one launch ----

// Blocks take their work in the order in which they start, and wait only for earlier work. So whatever a
// block waits for is already running, and no chain can deadlock. `counters` starts as zeros.
struct Chain {
  int* counters;  // the next ticket, then how many links of each chain are done

  int ticket() const {
    __shared__ int taken;
    if (threadIdx.x == 0) taken = atomicAdd(counters, 1);
    __syncthreads();
    return taken;
  }

  // Returns once `links` links of the chain are done. `seen` is what an earlier call found, at first 0.
  void wait(int chain, int links, int& seen) const {
    if (threadIdx.x == 0 && seen < links) {
      while ((seen = *static_cast<volatile int*>(counters + 1 + chain)) < links) {}
      __threadfence();
    }
    __syncthreads();
  }

  void publish(int chain, int links) const {
    __syncthreads();
    if (threadIdx.x == 0) {
      __threadfence();
      *static_cast<volatile int*>(counters + 1 + chain) = links;
    }
  }
};
