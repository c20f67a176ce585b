"""Many launches of one kernel as one launch, which reads their grids and arguments from a table.

The kernel's source is compiled as a function, which sees the `blockIdx` and `gridDim` of its own launch. The
table never changes, so a graph can replay it: addresses are arguments of the merged launch, and the table
holds only their numbers and the offsets from them. Nothing here needs a device.
"""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from pullback.core.dtypes import Array
from pullback.gpu.kernels.launch import Launch, cuda_source

_PRELUDE = cuda_source(__file__, "merged.cuh")
_CAPACITIES = 64, 496  # addresses. More than fit the 4 KB of a kernel's parameters take another launch
MAX_ADDRESSES = _CAPACITIES[-1] - 1  # the first is 0, for the words that are no address

# While launches are planned, an address is a tag, the number of a buffer, and an offset.
_TAG, _TAG_SHIFT, _SLOT_SHIFT = 0xA5D7, 48, 32
MAX_OFFSET = 1 << 31  # either way, since an address may point before its buffer
_MASK = (1 << 64) - 1
_GRID = struct.Struct("=IHH")  # the first word of a row

# How the merged kernel reads an argument at `words + {0}`, by the type that Python holds it in.
_INTEGER, _FLOAT = "pb::i64(words[{0}])", "pb::bitcast<double>(words[{0}])"
_COMPLEX, _BYTES = "*reinterpret_cast<pb::complex128*>(words + {0})", "pb_merged::Bytes{{words + {0}}}"


def can_merge(launch: Launch) -> bool:
    """Whether its kernel learns its place in the grid from `blockIdx` and `gridDim` alone."""
    return not re.search("cluster|ctaid|cooperative_groups", launch.source)


def stand_in(slot: int) -> int:
    """What stands for the address of buffer number `slot`. Less than `MAX_OFFSET` may be added to it."""
    return _TAG << _TAG_SHIFT | slot << _SLOT_SHIFT | MAX_OFFSET


class Row(NamedTuple):
    """A launch, with its grid and its arguments as words."""

    launch: Launch
    words: bytes
    reads: tuple[str, ...]  # the C++ expression of each argument
    slots: dict[int, int]  # the buffer that each stand-in names, by the number of its word

    @property
    def kind(self) -> Hashable:
        """Equal for the launches that can be merged."""
        return self.launch.source, self.launch.name, self.launch.block, self.reads, len(self.words)


def as_row(launch: Launch) -> Row:
    """For a launch whose arguments are all given. A stand-in is a Python int, or a word of some bytes."""
    words, reads, slots = bytearray(_GRID.pack(*launch.dimensions()[:3])), [], {}
    for arg in launch.args:
        if isinstance(arg, int | np.integer | np.bool_):
            read, data = _INTEGER, struct.pack("=Q", int(arg) & _MASK)
        elif isinstance(arg, float | np.floating):
            read, data = _FLOAT, struct.pack("=d", arg)
        elif isinstance(arg, complex | np.complexfloating):
            read, data = _COMPLEX, struct.pack("=dd", arg.real, arg.imag)
        else:
            read, data = _BYTES, memoryview(arg).tobytes()
        words += bytes(-len(words) % (16 if len(data) > 8 else 8))
        reads.append(read.format(first := len(words) // 8))
        words += data + bytes(-len(data) % 8)
        if isinstance(arg, int | bytes):
            for number, (word,) in enumerate(struct.iter_unpack("=Q", words[8 * first :]), first):
                if word >> _TAG_SHIFT == _TAG:
                    slots[number] = word >> _SLOT_SHIFT & 0xFFFF
                    struct.pack_into("=q", words, 8 * number, (word & 0xFFFFFFFF) - MAX_OFFSET)
    return Row(launch, bytes(words), tuple(reads), slots)


@lru_cache(256)
def _source(source: str, name: str, reads: tuple[str, ...], words: int, threads: int) -> str:
    functions = re.sub(r"__launch_bounds__\((?:[^()]|\([^()]*\))*\)", "", source)
    functions = re.sub(r"const __grid_constant__ ([\w:]+(?:<[^()]*?>)?) (\w+)", r"const \1& \2", functions)
    functions = functions.replace("__global__", "__forceinline__").replace("__restrict__", "")
    return f"""{_PRELUDE}{functions}
#line 1 "merged"
template <int SLOTS> __global__ void __launch_bounds__({threads})
pb_merged_launch(const __grid_constant__ pb::Array<pb::u64, SLOTS> addresses, const pb_merged::Block* blocks,
                 const pb_merged::Word* rows) {{
  __shared__ alignas(16) pb::u64 words[{words}];
  pb_merged::enter<{words}>(words, addresses, blocks, rows);
  pb::await_earlier();  // the table never changes, so it is read while earlier kernels run
  pb_merged::Caller<decltype(&{name})>::call<&{name}>({", ".join(reads)});
}}
"""


class Merged(NamedTuple):
    """A launch that takes `addresses(buffers)`, the address of `table`, and that plus `rows_at`."""

    launch: Launch
    table: Array
    rows_at: int
    addresses: Callable[[Sequence[int]], bytes]


def _blocks(rows: Sequence[Row]) -> Array:
    """For each block of the merged launch, its row and its index in that row's grid."""
    grids = np.array([_GRID.unpack_from(row.words) for row in rows], np.int64)
    counts = grids.prod(axis=1)
    owner = np.repeat(np.arange(len(rows)), counts)
    place, (wide, high, _) = np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner], grids[owner].T
    return np.stack([owner, place % wide, place // wide % high, place // wide // high], -1).astype(np.uint32)


def merged(rows: Sequence[Row]) -> Merged:
    """One launch for rows of one kind, which name at most `MAX_ADDRESSES` buffers."""
    words = np.frombuffer(b"".join([row.words for row in rows]), np.uint64).reshape(len(rows), -1)
    table, numbers = np.stack([words, np.zeros_like(words)], axis=-1), dict[int, int]()
    for i, row in enumerate(rows):
        for word, slot in row.slots.items():
            table[i, word, 1] = numbers.setdefault(slot, 1 + len(numbers))
    capacity = next(size for size in _CAPACITIES if size > len(numbers))
    pack = struct.Struct(f"=8x{len(numbers)}Q{8 * (capacity - 1 - len(numbers))}x").pack

    first, blocks, shared = rows[0].launch, _blocks(rows), max(row.launch.shared for row in rows)
    threads = math.prod(first.dimensions()[3:])
    source = _source(first.source, first.name, rows[0].reads, words.shape[1], threads)
    return Merged(
        Launch(
            source,
            f"pb_merged_launch<{capacity}>",
            len(blocks),
            first.block,
            (...,) * 3,
            shared,
            overlaps=True,
        ),
        np.frombuffer(blocks.tobytes() + table.tobytes(), np.uint8),
        blocks.nbytes,
        lambda buffers: pack(*map(buffers.__getitem__, numbers)),
    )


def batches(jobs: Sequence[Sequence[Row]]) -> Iterator[list[int]]:
    """The numbers of the jobs, in sets whose first rows merge, and their second rows, and so on."""
    alike: dict[Hashable, list[int]] = {}
    for number, rows in enumerate(jobs):
        alike.setdefault(tuple(row.kind for row in rows), []).append(number)
    for numbers in alike.values():
        batch, named = list[int](), set[int]()
        for number in numbers:
            slots = {slot for row in jobs[number] for slot in row.slots.values()}
            if batch and len(named) + len(slots - named) > MAX_ADDRESSES:
                yield batch
                batch, named = [], set()
            batch.append(number)
            named |= slots
        yield batch
