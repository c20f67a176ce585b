using namespace pb;

// A copy of row `step + lag` of a stacked array to a fixed place, or the other way if `lag` is -1.
struct Row {
  i64 nbytes, lag;
};

template <class Word> void copy_words(char* to, const char* from, i64 nbytes) {
  for (i64 i = thread_index(); i < nbytes / i64(sizeof(Word)); i += thread_count())
    reinterpret_cast<Word*>(to)[i] = reinterpret_cast<const Word*>(from)[i];
}

// Between two steps of a scan, stores the outputs of the last and loads the inputs of the next.
// `addresses` has each row's stacked array and then its place. A replayed graph counts in `base`.
template <int N>
__global__ void exchange_rows(const __grid_constant__ Array<char*, 2 * N> addresses,
                              const __grid_constant__ Array<Row, N> rows, const i64* base, i64 step, i64 length,
                              bool reverse) {
  Row row = rows.v[blockIdx.y];
  step += row.lag + (base ? *base : 0);
  if (step < 0 || step >= length) return;
  char* stacked = addresses.v[2 * blockIdx.y] + (reverse ? length - 1 - step : step) * row.nbytes;
  char* place = addresses.v[2 * blockIdx.y + 1];
  char *to = row.lag ? stacked : place, *from = row.lag ? place : stacked;
  if (row.nbytes % 16 == 0) copy_words<int4>(to, from, row.nbytes);
  else if (row.nbytes % 4 == 0) copy_words<int>(to, from, row.nbytes);
  else copy_words<char>(to, from, row.nbytes);
}

__global__ void advance(i64* base, i64 steps) { *base += steps; }
