// The kernels of tridiagonal.py: reduction by reflections, divide and conquer, and the way back.

// ---- Clusters: blocks that run at once, and write to each other's shared memory ----

#if __CUDA_ARCH__ >= 900
#define CLUSTER(blocks) __cluster_dims__(blocks, 1, 1)
#else
#define CLUSTER(blocks)
#endif

template <int Blocks> struct Cluster {
  int rank = blockIdx.x % Blocks;

  template <class T> T* in_block(int other, T* mine) const {
#if __CUDA_ARCH__ >= 900
    if (Blocks > 1) asm("mapa.u64 %0, %1, %2;" : "=l"(mine) : "l"(mine), "r"(other));
#endif
    return mine;
  }
  void sync() const {
#if __CUDA_ARCH__ >= 900
    if (Blocks > 1) {
      asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
      return;
    }
#endif
    __syncthreads();
  }
};

// ---- Reduction ----

// I - tau v v^H, whose adjoint takes a vector with this head and squared tail to `beta` times the first axis.
template <class T> struct Reflection {
  T tau = T(0), scale = T(0);  // v is 1, and then `scale` times the tail
  Real<T> beta = 0;

  Reflection(T head, Real<T> tail) {
    constexpr Real<T> negligible = smallest_normal<T> / epsilon<T>;  // far below the rounding of 2^LIFT
    if (tail == 0 && imag(head) == 0) {
      beta = real(head);
    } else if (abs2(head) + tail > negligible) {
      beta = -copysign(sqrt(abs2(head) + tail), real(head));
      tau = (T(beta) - head) / beta, scale = T(1) / (head - T(beta));
    }
  }
};

// What the owner of a column tells every block: its product with the newest v, and its entry in the next row.
template <class T> struct Message {
  T product, entry;
};

// A sum over a block, for the warps from `first` to before `stop`, which alone have terms. It meets once, so two
// sums in a row need their own `partials`. Shuffles are what a step mostly waits for, and this takes few.
template <class T> T sum_of_warps(T x, T* partials, int first, int stop) {
  int warp = threadIdx.x / 32;
  bool mine = warp >= first && warp < stop;
  if (mine) x = warp_sum(x, 32);
  if (mine && threadIdx.x % 32 == 0) partials[warp] = x;
  __syncthreads();
  T sums[2] = {T(0), T(0)};
  if (mine) {
#pragma unroll
    for (int other = 0; other < 16; ++other)
      if (other >= first && other < stop) sums[other % 2] += partials[other];
  }
  return sums[0] + sums[1];
}

// Sums four values over a warp at once. The lanes of each quarter get one of the totals.
template <class T> T quartered_sum(const T (&x)[4]) {
  bool upper = threadIdx.x & 16, odd = threadIdx.x & 8;
  T first = (upper ? x[2] : x[0]) + shuffle_xor(upper ? x[0] : x[2], 16);
  T second = (upper ? x[3] : x[1]) + shuffle_xor(upper ? x[1] : x[3], 16);
  return warp_sum((odd ? second : first) + shuffle_xor(odd ? first : second, 8), 8);
}

// a = Q t Q^H as in hetd2, from the lower triangle of matrices that `normalize` has scaled. A cluster takes one.
//
// Its blocks deal out the columns, and keep the last `kept` of theirs in shared memory and the rest in `spilled`.
// Each block has a thread for every row, with which it finds each reflection for itself. One pass over the columns
// then makes the previous update and the next product, so the blocks meet once a step.
//
// Column k of `reflections` gets v below row k. `leaves` gets the diagonal of t, torn apart at every entry of
// `couplings`, the one below it. Both are padded to `size`, with values above all others that nothing couples to.
template <class T, int Blocks>
__global__ CLUSTER(Blocks) __launch_bounds__(512) void tridiagonalize(
    Matrices<T> matrices, Matrices<T> spilled, Matrices<T> reflections, T* taus, double* leaves, double* couplings,
    double* ones, int size, int kept) {
  using R = Real<T>;
  constexpr int together = 4;  // columns that share a warp's loads of the vectors
  Team team;
  Cluster<Blocks> cluster;
  i64 index = blockIdx.x / Blocks;
  Matrix<T> a = matrices[index], outside = spilled[index];
  int n = a.rows, me = team.rank, lane = me % 32, warp = me / 32, warps = team.size / 32;
  int owned = (n - cluster.rank + Blocks - 1) / Blocks, first_kept = max(owned - kept, 0);
  Message<T>* inboxes = team.shared<Message<T>>(0);
  T *vs = reinterpret_cast<T*>(inboxes + 2 * n), *ws = vs + n, *us = ws + n, *inside = us + n;
  auto column = [&](int own) {
    return own < first_kept ? &outside.at(0, own * Blocks + cluster.rank) : inside + (own - first_kept) * n;
  };
  auto entry = [&](int i, int j) { return i > j ? a.at(i, j) : i < j ? conj(a.at(j, i)) : T(real(a.at(i, i))); };

  for (int own = warp; own < owned; own += warps)
    for (int i = lane; i < n; i += 32) column(own)[i] = entry(i, own * Blocks + cluster.rank);
  if (me < n) inboxes[me] = {T(0), entry(me, 0)};
  cluster.sync();

  T v = T(0), tau = T(0);
  R diagonal = 0, above = 0, below = 0;
  __shared__ T head, dots[16];
  __shared__ R tails[16];
#pragma unroll 1
  for (int k = 0; k < n; ++k) {
    const Message<T>* inbox = inboxes + k % 2 * n;
    bool live = me >= k && me < n;
    int first = k / 32, stop = (n + 31) / 32;
    T p = live ? tau * inbox[me].product : T(0);
    T shift = tau * R(-0.5) * sum_of_warps(conj(p) * v, dots, first, stop), w = multiply_add(shift, v, p);
    T x = live ? inbox[me].entry - v * conj(tau * inbox[k].product + shift) - w : T(0);
    if (me == k) diagonal = real(x);
    if (k == n - 1) break;
    if (me == k + 1) head = x;
    R tail = sum_of_warps(me > k + 1 ? abs2(x) : R(0), tails, first, stop);
    if (live) {
      Reflection<T> made(head, tail);
      T u = me == k + 1 ? T(1) : me > k + 1 ? x * made.scale : T(0);
      vs[me] = v, ws[me] = w, us[me] = u;
      if (cluster.rank == k % Blocks) reflections[index].at(me, k) = u;
      if (cluster.rank == 0 && me == k) taus[index * n + k] = made.tau, below = made.beta;
      if (me == k + 1) above = made.beta;
      v = u, tau = made.tau;
    }
    team.sync();

#pragma unroll 1
    for (int own = (k + Blocks - cluster.rank) / Blocks + warp; own < owned; own += together * warps) {
      T *columns[together], its_v[together], its_w[together], sums[together];
      bool present[together];
#pragma unroll
      for (int c = 0; c < together; ++c) {
        present[c] = own + c * warps < owned;
        int its = present[c] ? own + c * warps : own, j = its * Blocks + cluster.rank;
        columns[c] = column(its), its_v[c] = -conj(vs[j]), its_w[c] = -conj(ws[j]), sums[c] = T(0);
      }
#pragma unroll 2
      for (int i = k + 1 + lane; i < n; i += 32) {
        T row_v = vs[i], row_w = ws[i], row_u = us[i], held[together];
#pragma unroll
        for (int c = 0; c < together; ++c) held[c] = present[c] ? columns[c][i] : T(0);
#pragma unroll
        for (int c = 0; c < together; ++c) {
          held[c] = multiply_add(row_v, its_w[c], multiply_add(row_w, its_v[c], held[c]));
          if (present[c]) columns[c][i] = held[c];
          sums[c] = multiply_add(conj(held[c]), row_u, sums[c]);
        }
      }
      __syncwarp();
      T product = quartered_sum(sums);
      if (int its = own + lane / 8 * warps; its < owned && lane % 8 < Blocks) {
        Message<T>* slot = inboxes + (k + 1) % 2 * n + its * Blocks + cluster.rank;
        *cluster.in_block(lane % 8, slot) = {product, conj(column(its)[k + 1])};
      }
    }
    cluster.sync();
  }

  if (cluster.rank) return;
  double torn = fabs(double(above)) + fabs(double(below)), bound = team.max(fabs(double(diagonal)) + torn);
  for_range(team, 0, size, [&](int i) {
    i64 at = index * size + i;
    leaves[at] = i < n ? diagonal - torn : 2 * bound + 1, couplings[at] = i < n ? below : 0, ones[at] = 1;
  });
}

// ---- Divide and conquer ----
//
// Two solved halves and their coupling are diag(d) + rho z z^T. Its eigenvalues are the roots of a secular equation,
// and its vectors come from the z for which the computed roots are exact (Gu and Eisenstat, 1995). That needs only
// distinct d and nonzero z. So in place of deflation, d[i] moves up by i spacings, and z away from zero, both by less
// than rounding. The moved d is never formed: its differences are, and they keep all their digits.

struct Pole {
  double value, z;
  int source;  // its place before sorting
};

struct Root {
  double offset;
  int pole;  // the nearer one
};

// The merge that holds `item`, one of all the merges' rows. A warp takes a row, unless a kernel says otherwise.
struct Merge {
  i64 start;
  int size, row, lane = threadIdx.x % 32;
  const Pole* poles;
  double rho, spacing;

  Merge(i64 item, int size, const Pole* all, const double* couplings)
      : start(item - item % size), size(size), row(item % size), poles(all + start) {
    rho = fabs(couplings[start + size / 2 - 1]);
    spacing = epsilon<double> / size * fmax(rho, fmax(fabs(poles[0].value), fabs(poles[size - 1].value)));
  }
  bool coupled() const { return rho > fmax(spacing, 0x1p-100); }
  double gap(int i, int j) const { return (poles[i].value - poles[j].value) + (i - j) * spacing; }
  double beyond(Root root, int i) const { return gap(root.pole, i) + root.offset; }
};

inline i64 warp_item() { return (i64(blockIdx.x) * blockDim.x + threadIdx.x) / 32; }

// To about a unit in the last place, for a normal number, and with no branch.
inline double reciprocal(double x) {
  double y;
  asm("rcp.approx.ftz.f64 %0, %1;" : "=d"(y) : "d"(x));
  y = fma(y, fma(-x, y, 1), y);
  return fma(y, fma(-x, y, 1), y);
}

// Sorts the values of two halves, each with its entry of z. `halves` has their vectors, in C order.
__global__ void sort_poles(const double* values, const double* halves, const double* couplings, Pole* poles,
                           int size, i64 rows) {
  i64 item = warp_item(), start = item - item % size;
  if (item >= rows) return;
  int row = item % size, half = size / 2, place = 0;
  double mine = values[item];
  for (int i = threadIdx.x % 32; i < size; i += 32)
    place += values[start + i] < mine || (values[start + i] == mine && i < row);
  place = warp_sum(place, 32);
  double z = halves[start * half + (half - 1) * half + row];  // the last row of one, then the first of the other
  if (row >= half && couplings[start + half - 1] < 0) z = -z;
  if (threadIdx.x % 32 == 0) poles[start + place] = {mine, copysign(fmax(fabs(z), 0x1p-100), z), row};
}

// Finds the root of 1 / rho + sum(z^2 / (d - x)) that follows each pole, by bisecting the bits of its offset.
template <int Each>
__global__ void find_roots(const Pole* poles, const double* couplings, Root* roots, double* values, int size,
                           i64 rows) {
  i64 item = warp_item();
  if (item >= rows) return;
  Merge merge(item, size, poles, couplings);
  int j = merge.row, origin = j, width = min(size, 32);
  bool last = j == size - 1;
  if (!merge.coupled()) {
    values[item] = poles[item].value;
    return;
  }
  double gaps[Each], weights[Each], constant = 1 / merge.rho;
  auto load = [&] {
#pragma unroll
    for (int e = 0; e < Each; ++e) {
      int i = 32 * e + merge.lane % width;
      gaps[e] = merge.gap(i, origin), weights[e] = merge.poles[i].z * merge.poles[i].z;
    }
  };
  auto secular = [&](double offset) {
    double sum = 0;
#pragma unroll
    for (int e = 0; e < Each; ++e) sum = fma(weights[e], reciprocal(gaps[e] - offset), sum);
    return constant + warp_sum(sum, width);
  };
  load();
  double reach = last ? 4 * merge.rho : merge.gap(j + 1, j) / 2, side = 1;
  if (!last && secular(reach) < 0) origin = j + 1, side = -1, load();
  i64 near = __double_as_longlong(reach * 0x1p-400), far = __double_as_longlong(reach);
#pragma unroll 1
  while (far - near > 1) {
    i64 middle = near + (far - near) / 2;
    if (side * secular(side * __longlong_as_double(middle)) < 0) near = middle;
    else far = middle;
  }
  double offset = side * __longlong_as_double(far), value = fmax(merge.poles[origin].value + offset, poles[item].value);
  roots[item] = {offset, origin}, values[item] = last ? value : fmin(value, poles[item + 1].value);
}

// The z for which the roots are exact, up to a factor, by Loewner's formula.
__global__ void fit_weights(const Pole* poles, const double* couplings, const Root* roots, double* z, int size,
                            i64 rows) {
  i64 item = warp_item();
  if (item >= rows) return;
  Merge merge(item, size, poles, couplings);
  if (!merge.coupled()) return;
  double product = 1;
#pragma unroll 4
  for (int j = merge.lane; j < size; j += 32)
    product *= merge.beyond(roots[merge.start + j], merge.row) / (j == merge.row ? merge.rho : merge.gap(j, merge.row));
  product = warp_reduce(product, [](double a, double b) { return a * b; }, 32);
  z[item] = copysign(sqrt(product), poles[item].z);
}

// The vectors in the basis of the two halves. `turns` has a matrix for each half, stored by columns.
__global__ void form_turns(const Pole* poles, const double* couplings, const Root* roots, const double* z,
                           double* turns, int size, i64 rows) {
  i64 item = warp_item();
  if (item >= rows) return;
  Merge merge(item, size, poles, couplings);
  auto entry = [&](int i) {
    return merge.coupled() ? -z[merge.start + i] * reciprocal(merge.beyond(roots[item], i)) : double(i == merge.row);
  };
  double sum = 0;
#pragma unroll 4
  for (int i = merge.lane; i < size; i += 32) sum += abs2(entry(i));
  double inverse = 1 / sqrt(warp_sum(sum, 32));
  int half = size / 2;
#pragma unroll 4
  for (int i = merge.lane; i < size; i += 32) {
    int source = merge.poles[i].source;
    turns[(merge.start + source / half * half) * size + merge.row * half + source % half] = entry(i) * inverse;
  }
}

// ---- The way back ----

// Writes each value, and Q times its vector unless `out` has no columns. A warp keeps one vector in registers.
template <class T, int Each>
__global__ void reflect_back(Matrices<T> reflections, const T* taus, const double* values, const double* vectors,
                             int size, Real<T>* w, Matrices<T> out) {
  int n = reflections.first.rows, lane = threadIdx.x % 32;
  i64 item = warp_item(), index = item / n;
  if (index >= reflections.count) return;
  int j = item % n;
  w[item] = values[index * size + j];
  if (!out.first.columns) return;
  T x[Each], next[Each], next_tau;
  auto load = [&](int k) {
    const T* v = &reflections[index].at(0, k);
    next_tau = taus[index * n + k];
#pragma unroll
    for (int e = 0; e < Each; ++e) next[e] = 32 * e + lane < n && 32 * e + lane > k ? v[32 * e + lane] : T(0);
  };
#pragma unroll
  for (int e = 0; e < Each; ++e)
    x[e] = T(32 * e + lane < n ? Real<T>(vectors[(index * size + 32 * e + lane) * size + j]) : Real<T>(0));
  load(n - 2);
#pragma unroll 1
  for (int k = n - 2; k >= 0; --k) {
    T v[Each], tau = next_tau, dots[2] = {T(0), T(0)};
#pragma unroll
    for (int e = 0; e < Each; ++e) v[e] = next[e];
    load(max(k - 1, 0));
#pragma unroll
    for (int e = 0; e < Each; ++e) dots[e % 2] = multiply_add(conj(v[e]), x[e], dots[e % 2]);
    T weight = -tau * warp_sum(dots[0] + dots[1], 32);
#pragma unroll
    for (int e = 0; e < Each; ++e) x[e] = multiply_add(weight, v[e], x[e]);
  }
#pragma unroll
  for (int e = 0; e < Each; ++e)
    if (32 * e + lane < n) out[index].at(32 * e + lane, j) = x[e];
}
