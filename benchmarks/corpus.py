"""A corpus that needs no download: `python -m benchmarks.corpus FOLDER [MEGABYTES]`.

It is Python source from the installed packages, in an order that depends only on the files' names. Every hundredth
file is held out. With PyTorch, JAX and SciPy installed there is enough for the default, about 50M GPT-2 tokens.
"""

import hashlib
import sys
import sysconfig
from pathlib import Path

_LARGEST_FILE = 200_000  # bytes; larger ones are mostly tables


def write_corpus(folder: Path, megabytes: float = 112) -> tuple[Path, Path]:
    """Returns the training and the validation text."""
    root = Path(sysconfig.get_path("purelib"))
    files = sorted(root.rglob("*.py"), key=lambda path: hashlib.sha256(bytes(path.relative_to(root))).digest())
    texts: dict[str, None] = {}
    size = 0
    for path in files:
        if 0 < path.stat().st_size <= _LARGEST_FILE and size < megabytes * 1e6:
            text = path.read_text(encoding="utf-8", errors="ignore").replace("\0", "")
            size += 0 if text in texts else len(text)  # a copy could stand on both sides of the split
            texts[text] = None
    if size < megabytes * 1e6:
        raise SystemExit(f"{root} has only {size / 1e6:.0f} MB of source, not {megabytes}. Install JAX and SciPy too.")
    folder.mkdir(parents=True, exist_ok=True)
    training, validation = folder / "train.txt", folder / "val.txt"
    for target, held_out in (training, False), (validation, True):
        chosen = (text for index, text in enumerate(texts) if (index % 100 == 0) == held_out)
        target.write_text("<|endoftext|>".join(chosen), encoding="utf-8")
    return training, validation


if __name__ == "__main__":
    print(*write_corpus(Path(sys.argv[1]), *map(float, sys.argv[2:])))
