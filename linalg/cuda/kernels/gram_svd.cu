// The kernels of gram_svd.py. `gram` is -B^H B, whose ascending eigenvalues give descending singular values.
// All the matrices are single and stored by columns, and a block takes a column.

// What `survey` found. Each field starts as 0 and only grows.
struct Findings {
  int coupled;    // some columns are not yet orthogonal
  int steep;      // and for some of them the angle is too large for a first-order formula
  int spread;     // and some of those are too far apart for a window
  int unsettled;  // how many trailing columns hold all the distant pairs whose angles are not tiny
  int vanishing;  // some column is as small as the rounding of the largest
  int live;       // how many leading columns hold all that do not vanish
  int norm;       // the bits of a float: the 1-norm of the angles
};

template <class T> Real<T> squared_norm(const Matrix<T>& gram, int j) { return -real(gram.at(j, j)); }

// The squared norm up to which a column is mere rounding.
template <class T> Real<T> noise_floor(const Team& team, const Matrix<T>& gram) {
  Real<T> largest = 0;
  for_range(team, 0, gram.rows, [&](int i) { largest = fmax(largest, squared_norm(gram, i)); });
  return 64 * epsilon<T> * epsilon<T> * team.max(largest);
}

// Writes the skew-Hermitian matrix of the small angles that would, to first order, make the first `leading`
// columns orthogonal to all, divided by `damping`. Columns `reach` apart share a window.
template <class T>
__global__ void survey(Matrices<T> grams, Matrices<T> angles, Findings* found, Real<T> tolerance, int reach,
                       int leading, int damping) {
  using R = Real<T>;
  Team team;
  Matrix<T> gram = grams.first;
  int n = gram.rows, j = team.item;
  R floor = noise_floor(team, gram), mine = squared_norm(gram, j), sum = 0;
  Findings seen{};
  for_range(team, 0, n, [&](int i) {
    R other = squared_norm(gram, i), gap = other - mine;
    T product = i < j ? gram.at(i, j) : conj(gram.at(j, i));
    R size = magnitude(product), allowed = tolerance * (sqrt(mine) * sqrt(other));
    bool live = i != j && fmin(mine, other) > floor, distant = abs(i - j) > reach;
    bool steep = size > R(0.1) * fabs(gap);
    if (live && size > allowed) {
      seen.coupled = 1, seen.steep |= steep, seen.spread |= steep && distant;
      if (distant && size > R(1e-4) * fabs(gap)) seen.unsettled = max(seen.unsettled, n - min(i, j));
    }
    T angle = live && !steep && size > allowed / 8 && min(i, j) < leading ? product / (gap * damping) : T(0);
    angles.first.at(i, j) = angle, sum += magnitude(angle);
  });
  seen.vanishing = mine <= floor, seen.live = seen.vanishing ? 0 : j + 1;
  seen.norm = __float_as_int(team.sum(sum));
  for (int field = 0; field < sizeof(Findings) / sizeof(int); ++field) {
    int value = warp_max(reinterpret_cast<int*>(&seen)[field]);
    if (value && team.rank % 32 == 0) atomicMax(reinterpret_cast<int*>(found) + field, value);
  }
}

// The identity, with the block of `gram` from `start` on, scaled for cuSOLVER, in its corner.
template <class T> __global__ void isolate(Matrices<T> grams, Matrices<T> out, int start) {
  Team team;
  Matrix<T> gram = grams.first;
  int j = team.item;
  Real<T> largest = 0;
  for_range(team, start, gram.rows, [&](int i) { largest = fmax(largest, squared_norm(gram, i)); });
  int exponent = LIFT + unit_exponent(team.max(largest));
  for_range(team, 0, gram.rows, [&](int i) {
    T x = -levelled(-scaled(gram.at(i, j), exponent), i == j);
    out.first.at(i, j) = min(i, j) < start ? T(i == j) : i > j + 1 ? dithered(x, i, j) : x;
  });
}

// Sorts the orthogonal columns of B, which lie on top of V in `stack`, into an SVD. Vanishing columns of `u`
// are left zero. `u` and `vh` have no rows if they are not wanted.
template <class T>
__global__ void extract(Matrices<T> grams, Matrices<T> stack, Matrices<T> u, Real<T>* s, Matrices<T> vh) {
  Team team;
  Matrix<T> gram = grams.first;
  int n = gram.rows, m = u.first.rows, j = team.item, place = 0;
  Real<T> mine = squared_norm(gram, j), norm = sqrt(fabs(mine));
  Real<T> inverse = mine > noise_floor(team, gram) ? 1 / norm : 0;
  for_range(team, 0, n, [&](int i) {
    place += squared_norm(gram, i) > mine || (squared_norm(gram, i) == mine && i < j);
  });
  place = team.sum(place);
  if (team.rank == 0) s[place] = norm;
  for_range(team, 0, m, [&](int i) { u.first.at(i, place) = stack.first.at(i, j) * inverse; });
  for_range(team, 0, vh.first.rows, [&](int i) { vh.first.at(place, i) = conj(stack.first.at(m + i, j)); });
}
