using namespace pb;

// One block's share of a copy between a buffer and its place in the arena.
struct Piece {
  i64 buffer, offset, place, nbytes;
};

// The buffers' addresses come by value, so that a call needs no transfer of its own.
template <int N>
__global__ void stage(const __grid_constant__ Array<char*, N> buffers, char* arena, const Piece* pieces,
                      bool inward) {
  Piece piece = pieces[blockIdx.x];
  char *outside = buffers.v[piece.buffer] + piece.offset, *inside = arena + piece.place;
  const char* __restrict__ from = inward ? outside : inside;
  char* __restrict__ to = inward ? inside : outside;
  int nbytes = piece.nbytes, words = nbytes / 16, tail = 16 * words + threadIdx.x;
#pragma unroll 4
  for (int i = threadIdx.x; i < words; i += blockDim.x)
    reinterpret_cast<int4*>(to)[i] = reinterpret_cast<const int4*>(from)[i];
  if (tail < nbytes) to[tail] = from[tail];
}

__global__ void pointer_array(char** table, char* base, i64 count, i64 stride) {
  for (i64 i = thread_index(); i < count; i += thread_count()) table[i] = base + i * stride;
}
