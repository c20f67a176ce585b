// What goes before and after cuSOLVER's spectral routines, which must see only finite entries of moderate size.

// A matrix's level is the exponent of its largest entry plus BIAS, or one of the other two.
constexpr int ZERO = 0, BIAS = 2048, NOT_FINITE = 4096;

// Each of `count` dense matrices of `size` entries has gridDim.y blocks. `levels` starts as zeros.
template <class T> __global__ void find_level(const T* a, i64 size, int* levels) {
  Team team;
  Real<T> largest = 0;
#pragma unroll 1
  for (i64 e = blockIdx.y * team.size + team.rank; e < size; e += gridDim.y * team.size)
    largest = fmax(largest, largest_part(a[team.item * size + e]));
  largest = team.max(largest);
  if (team.rank == 0 && largest > 0)
    atomicMax(levels + team.item, isfinite(largest) ? BIAS + ilogb(largest) : NOT_FINITE);
}

// Scales each matrix to entries of about 2^LIFT. The identity stands in for one that is zero or not finite.
template <class T> __global__ void normalize(T* a, i64 size, int rows, bool hermitian, const int* levels) {
  Team team;
  int level = levels[team.item];
  a += team.item * size;
#pragma unroll 1
  for (i64 e = blockIdx.y * team.size + team.rank; e < size; e += gridDim.y * team.size) {
    bool diagonal = e / rows == e % rows;
    T x = level == ZERO || level == NOT_FINITE ? T(diagonal) : scaled(a[e], BIAS + LIFT - level);
    a[e] = hermitian ? levelled(x, diagonal) : x;
  }
}

// Scales each matrix's n values back, and adds to `info` what cuSOLVER could not know. A block to a matrix.
template <class T> __global__ void restore(T* values, int n, bool hermitian, const int* levels, int* info) {
  Team team;
  int level = levels[team.item];
  for (int i = team.rank; i < n; i += team.size) {
    T& value = values[team.item * n + i];
    if (level == NOT_FINITE || !isfinite(largest_part(value))) info[team.item] = 1;
    if (hermitian) value -= T(diagonal_shift<T>);
    value = level == ZERO ? T(0) : scaled(value, level == NOT_FINITE ? 0 : level - BIAS - LIFT);
  }
}

// Unit eigenvectors from those of geev, with a warp to each. For a real matrix, geev gives the real and the
// imaginary part of a conjugate pair side by side, under the value above the axis and the one below.
template <class T>
__global__ void unpack_eigenvectors(Matrices<T> packed, const Complex<Real<T>>* w, Matrices<Complex<Real<T>>> v) {
  using Z = Complex<Real<T>>;
  Team team;
  int n = v.first.rows, j = team.item % n;
  Matrix<T> in = packed[team.item / n];
  Real<T> height = imag(w[team.item]), sum = 0;
  auto entry = [&](int i) -> Z {
    if constexpr (!is_complex<T>) {
      if (height > 0 && j + 1 < n) return {in.at(i, j), in.at(i, j + 1)};
      if (height < 0 && j > 0) return {in.at(i, j - 1), -in.at(i, j)};
    }
    return in.at(i, j);
  };
  for (int i = team.rank; i < n; i += team.size) sum += abs2(entry(i));
  Real<T> norm = sqrt(team.sum(sum));
  for (int i = team.rank; i < n; i += team.size) v[team.item / n].at(i, j) = entry(i) / norm;
}
