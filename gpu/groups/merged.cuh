// Turns the kernels that follow into functions, so that one launch can stand for many. The host side is merging.py.
namespace pb_merged {

using pb::i64;
using pb::u64;

// A block of the merged launch is block (x, y, z) of the launch in that `row` of the table.
struct alignas(16) Block { unsigned row, x, y, z; };

// Eight bytes of a launch's arguments: `value`, plus the merged launch's address number `slot`.
struct alignas(16) Word { u64 value, slot; };

__shared__ uint3 block_index, grid_size;

// Fills `words` with this block's row, which starts with the size of its grid.
template <int WORDS, int SLOTS>
void enter(u64* words, const pb::Array<u64, SLOTS>& addresses, const Block* blocks, const Word* rows) {
  const Block block = blocks[blockIdx.x];
  const Word* row = rows + i64(block.row) * WORDS;
  const int rank = threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
  for (int i = rank; i < WORDS; i += blockDim.x * blockDim.y * blockDim.z) {
    const Word word = row[i];
    words[i] = word.value + addresses.v[word.slot];
    if (i == 0) {
      block_index = {block.x, block.y, block.z};
      grid_size = {unsigned(word.value), unsigned(word.value >> 32) & 0xffff, unsigned(word.value >> 48)};
    }
  }
  __syncthreads();
}

// An argument is stored as Python holds it, and converted here, where the parameter's type is known.
struct Bytes { const u64* words; };
template <class P> struct To {
  template <class A> static P from(A value) { return P(value); }
  static P from(Bytes bytes) { return *reinterpret_cast<const P*>(bytes.words); }
};
template <class P> struct To<P*> {
  static P* from(i64 address) {
    P* pointer = reinterpret_cast<P*>(address);
    __builtin_assume(__isGlobal(pointer));
    return pointer;
  }
};
template <class P> struct To<const P&> {
  static const P& from(Bytes bytes) { return *reinterpret_cast<const P*>(bytes.words); }
};

template <class Kernel> struct Caller;
template <class... P> struct Caller<void (*)(P...)> {
  template <void (*kernel)(P...), class... A> static __forceinline__ void call(A... args) {
    kernel(To<P>::from(args)...);
  }
};

inline i64 merged_thread_index() { return i64(block_index.x) * blockDim.x + threadIdx.x; }
inline i64 merged_thread_count() { return i64(grid_size.x) * blockDim.x; }

}  // namespace pb_merged

namespace pb {
using pb_merged::merged_thread_count;
using pb_merged::merged_thread_index;
}  // namespace pb

#define blockIdx pb_merged::block_index
#define gridDim pb_merged::grid_size
#define thread_index merged_thread_index
#define thread_count merged_thread_count
