"""Compiled code kept on disk between processes: bytes in, bytes out.

Nothing here can fail a compilation. A damaged file, a read-only folder or a race is a miss.
"""

import contextlib
import hashlib
import os
import re
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

LIMIT = 512 << 20
"""The most bytes kept. The entries used longest ago go first."""

# Each shard keeps to its share of the limit, so a write never has to list the whole cache.
_SHARDS = 32
# The folder may be one that the user keeps other things in: only these names are ever deleted.
_OURS = re.compile(r"[0-9a-f]{64}\.(bin|\w+\.tmp)")
_CHECKSUM = hashlib.sha256().digest_size


def directory() -> Path | None:
    """The cache's folder, or None if `PULLBACK_CACHE_DIR` turns the cache off."""
    chosen = os.environ.get("PULLBACK_CACHE_DIR", "")
    if chosen.lower() in ("none", "off", "memory"):
        return None
    if chosen:
        return Path(os.path.expanduser(chosen))
    import platformdirs

    return platformdirs.user_cache_path("pullback", appauthor=False)


def cached(key: Iterable[str], build: Callable[[], bytes]) -> bytes:
    """What `build()` returns, from disk if it was built before. `key` holds all that it depends on."""
    root = directory()
    if root is None:
        return build()
    digest = hashlib.sha256(repr(tuple(key)).encode()).digest()
    path = root / f"{digest[0] % _SHARDS:02}" / f"{digest.hex()}.bin"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:_CHECKSUM] == _checksum(digest, stored[_CHECKSUM:]):
            with contextlib.suppress(OSError):
                os.utime(path)
            return stored[_CHECKSUM:]
    data = build()
    with contextlib.suppress(OSError):
        _write(path, _checksum(digest, data) + data)
        _evict(path.parent, LIMIT // _SHARDS)
    return data


def usage() -> tuple[int, int]:
    """The number of entries and their size in bytes."""
    sizes = [size for shard in _shards() for _, size, _ in _entries(shard)]
    return len(sizes), sum(sizes)


def clear() -> None:
    """Deletes every entry that can be deleted."""
    for shard in _shards():
        _evict(shard, -1)


def _checksum(digest: bytes, data: bytes) -> bytes:
    return hashlib.sha256(digest + data).digest()


def _write(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    handle, draft = tempfile.mkstemp(prefix=f"{path.stem}.", suffix=".tmp", dir=path.parent)
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(data)
        os.replace(draft, path)
    except BaseException:
        os.unlink(draft)
        raise


def _shards() -> list[Path]:
    root = directory()
    return [] if root is None else [root / f"{index:02}" for index in range(_SHARDS)]


def _entries(shard: Path) -> list[tuple[float, int, str]]:
    """(last use, size, path) of each entry, oldest first."""
    found = []
    with contextlib.suppress(OSError), os.scandir(shard) as listing:
        for entry in listing:
            if _OURS.fullmatch(entry.name):
                with contextlib.suppress(OSError):
                    status = entry.stat()
                    found.append((status.st_mtime, status.st_size, entry.path))
    return sorted(found)


def _evict(shard: Path, budget: int) -> None:
    entries = _entries(shard)
    total = sum(size for _, size, _ in entries)
    for _, size, path in entries:
        if total <= budget:
            break
        with contextlib.suppress(OSError):
            os.unlink(path)
        total -= size
