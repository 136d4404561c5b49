"""Keeps what is slow to derive from text files: their tokens, and tokenizers learnt from them."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from hotloop.data.reading import reading
from hotloop.errors import UserError
from hotloop.files import cache_folder, replacing

# Raise this whenever the same files and recipe would give other bytes.
VERSION = 1


def cached(kind: str, recipe: str, files: Sequence[Path], build: Callable[[], Iterable[bytes]]) -> Path:
    """A file of the bytes that `build` yields. It is built again when `recipe` or any of `files` has changed."""
    key = hashlib.sha256(recipe.encode())
    for file in files:
        with reading(file):
            status = file.stat()
        # ctime catches an edit that keeps the size and restores mtime, as `cp -p` can.
        key.update(ascii((str(file.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
    path = cache_folder() / f"{kind}-v{VERSION}" / key.hexdigest()[:32]
    try:
        if not path.exists():
            with replacing(path) as aside, aside.open("wb") as output:
                output.writelines(build())
    except OSError as error:
        raise UserError(
            f"Cannot write to {path.parent}: {error.strerror}. Set HOTLOOP_CACHE to a writable folder with free space."
        ) from error
    return path
