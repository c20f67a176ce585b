// QR by Householder reflections, as geqrf and orgqr do it: H = I - tau v v^H, where v[k] = 1 is implied.
// Columns are contiguous. Entry i of a column is always the business of the same thread of a team.

template <class Group, class Visit> void for_rows(const Group& team, int start, int stop, Visit visit) {
#pragma unroll 4
  for (int i = start + ((team.rank - start) & (team.size - 1)); i < stop; i += team.size) visit(i);
}

// The sum of squares of x[start:stop] * 2^exponent, with an exponent that keeps it and `beside` in range.
template <class R> struct Squares {
  R sum;
  int exponent;
  bool zero;
};

template <class T, class Group>
Squares<Real<T>> squares(const Group& team, const T* x, int start, int stop, T beside = T(0)) {
  using R = Real<T>;
  constexpr R safe = smallest_normal<T> / (epsilon<T> * epsilon<T>);
  R sum = 0, largest = 0;
  for_rows(team, start, stop, [&](int i) { sum += abs2(x[i]); });
  sum = team.sum(sum);
  if (sum > safe && sum + abs2(beside) < 1 / safe) return {sum, 0, false};

  for_rows(team, start, stop, [&](int i) { largest = fmax(largest, largest_part(x[i])); });
  largest = team.max(largest);
  int exponent = unit_exponent(fmax(largest, largest_part(beside)));
  sum = 0;
  for_rows(team, start, stop, [&](int i) { sum += abs2(scaled(x[i], exponent)); });
  return {team.sum(sum), exponent, largest == 0};
}

template <class T, class Group> Real<T> remaining_norm(const Group& team, const T* x, int k, int m) {
  auto found = squares(team, x, k, m);
  return pivot_size(scaled(sqrt(found.sum), -found.exponent));
}

// Finds the reflection that clears x below entry k, as larfg does. Leaves v below the new x[k]; returns tau.
template <class T, class Group> T make_reflection(const Group& team, T* x, int k, int m) {
  team.sync();
  T alpha = x[k];
  team.sync();
  auto tail = squares(team, x, k + 1, m, alpha);
  if (tail.zero && imag(alpha) == 0) return T(0);
  auto in_range = [&](T value) { return tail.exponent ? scaled(value, tail.exponent) : value; };
  alpha = in_range(alpha);
  Real<T> beta = -copysign(sqrt(abs2(alpha) + tail.sum), real(alpha));
  T inverse = T(1) / (alpha - T(beta)), diagonal = T(scaled(beta, -tail.exponent));
  for_rows(team, k, m, [&](int i) { x[i] = i == k ? diagonal : in_range(x[i]) * inverse; });
  return (T(beta) - alpha) / beta;
}

// x = (I - tau v v^H) x.
template <class T, class Group>
void reflect(const Group& team, const T* __restrict__ v, T tau, T* __restrict__ x, int k, int m) {
  if (tau == T(0)) return;
  T dot = T(0);
  for_rows(team, k, m, [&](int i) { dot = multiply_add(i == k ? T(1) : conj(v[i]), x[i], dot); });
  T weight = -tau * team.sum(dot);
  for_rows(team, k, m, [&](int i) { x[i] = multiply_add(weight, i == k ? T(1) : v[i], x[i]); });
}

// x = column j of Q, the product of the first `steps` reflections.
template <class T, class Group>
void form_column(const Group& team, const T* v, i64 pitch, const T* tau, int steps, int j, T* x, int m) {
  for_rows(team, 0, m, [&](int i) { x[i] = T(i == j); });
  for (int k = min(j, steps - 1); k >= 0; --k) reflect(team, v + k * pitch, tau[k], x, k, m);
}

// All of QR in shared memory, with a thread to a column. It pivots if `permutation` is not null.
template <class T>
__global__ void small_qr(Matrices<T> a, Matrices<T> q, Matrices<T> r, int* permutation, int team_size, int pitch) {
  __shared__ T all_taus[64];
  __shared__ int all_orders[64];
  Team team(team_size, a.count);
  Matrix<T> in = a[team.item], out_q = q[team.item], out_r = r[team.item];
  int m = in.rows, n = in.columns, steps = min(m, n), me = team.rank;
  T *work = team.shared<T>(pitch * (n + out_q.columns)), *formed = work + pitch * n, *mine = work + me * pitch;
  T* tau = all_taus + team.slot * team_size;
  int* order = all_orders + team.slot * team_size;
  for_entries(team, in, [&](int i, int j) { work[j * pitch + i] = in.at(i, j); });
  order[me] = me;
  team.sync();

  for (int k = 0; k < steps; ++k) {
    if (permutation) {
      auto candidate = Candidate<Real<T>>::none();
      if (me >= k && me < n) candidate = {remaining_norm(Alone(), mine, k, m), me};
      int chosen = team.best(candidate).tag;
      team.sync();
      for_rows(team, 0, m, [&](int i) { exchange(work[k * pitch + i], work[chosen * pitch + i]); });
      if (me == 0) exchange(order[k], order[chosen]);
      team.sync();
    }
    if (me == k) tau[k] = make_reflection(Alone(), mine, k, m);
    team.sync();
    if (me > k && me < n) reflect(Alone(), work + k * pitch, conj(tau[k]), mine, k, m);
  }
  if (me < out_q.columns) form_column(Alone(), work, pitch, tau, steps, me, formed + me * pitch, m);
  team.sync();

  for_entries(team, out_q, [&](int i, int j) { out_q.at(i, j) = formed[j * pitch + i]; });
  for_entries(team, out_r, [&](int i, int j) { out_r.at(i, j) = i <= j ? work[j * pitch + i] : T(0); });
  if (permutation && me < n) permutation[team.item * n + me] = order[me];
}

// geqrf with a block to a column, which it keeps in shared memory. The columns of a matrix are a chain: each
// takes the earlier reflections as they are made, and then makes its own.
template <class T> __global__ void chained_qr(Matrices<T> work, T* tau, int* counters) {
  Team team;
  Chain chains{counters};
  int m = work.first.rows, n = work.first.columns, steps = min(m, n);
  int ticket = chains.ticket(), index = ticket / n, j = ticket % n, seen = 0;
  Matrix<T> a = work[index];
  T *x = team.shared<T>(m), *home = &a.at(0, j);
  tau += i64(index) * steps;

  for_rows(team, 0, m, [&](int i) { x[i] = home[i]; });
  for (int k = 0; k < min(j, steps); ++k) {
    chains.wait(index, k + 1, seen);
    reflect(team, &a.at(0, k), conj(tau[k]), x, k, m);
  }
  T made = j < steps ? make_reflection(team, x, j, m) : T(0);
  for_rows(team, 0, m, [&](int i) { home[i] = x[i]; });
  if (j >= steps) return;
  if (team.rank == 0) tau[j] = made;
  chains.publish(index, j + 1);
}

// orgqr with a block to a column of q, the last and longest first.
template <class T> __global__ void form_q(Matrices<T> work, const T* tau, Matrices<T> q) {
  Team team;
  int m = q.first.rows, columns = q.first.columns, steps = min(m, work.first.columns);
  int index = blockIdx.x / columns, j = columns - 1 - blockIdx.x % columns;
  T* x = team.shared<T>(m);
  form_column(team, work[index].data, work.first.column_step, tau + i64(index) * steps, steps, j, x, m);
  for_rows(team, 0, m, [&](int i) { q[index].at(i, j) = x[i]; });
}

// The first half of step k of pivoted QR, with a block to each column from k on: applies the last
// reflection, if there is one, and measures what is left.
template <class T> __global__ void reflect_and_measure(Matrices<T> work, const T* tau, Real<T>* norms, int k) {
  Team team;
  int m = work.first.rows, n = work.first.columns, j = k + blockIdx.x % (n - k);
  i64 index = blockIdx.x / (n - k);
  Matrix<T> a = work[index];
  if (k > 0) reflect(team, &a.at(0, k - 1), conj(tau[index * min(m, n) + k - 1]), &a.at(0, j), k - 1, m);
  Real<T> norm = remaining_norm(team, &a.at(0, j), k, m);
  if (team.rank == 0) norms[index * n + j] = norm;
}

// The second half, with a block to a matrix: brings in the longest column, and makes its reflection.
template <class T>
__global__ void pivot_and_clear(Matrices<T> work, T* tau, const Real<T>* norms, int* permutation, int k) {
  Team team;
  Matrix<T> a = work[team.item];
  int m = a.rows, n = a.columns;
  norms += team.item * n, permutation += team.item * n;
  auto best = Candidate<Real<T>>::none();
  for_rows(team, k, n, [&](int j) { best = best.better(best, {norms[j], j}); });
  int chosen = team.best(best).tag;
  for_rows(team, 0, m, [&](int i) { exchange(a.at(i, k), a.at(i, chosen)); });
  T made = make_reflection(team, &a.at(0, k), k, m);
  if (team.rank == 0) tau[team.item * min(m, n) + k] = made, exchange(permutation[k], permutation[chosen]);
}
