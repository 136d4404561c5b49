"""Times `prepare` against the tokenizer library alone: `python -m benchmarks.preparing SAMPLE --megabytes 10 100`.

SAMPLE is a text or JSON Lines file, which is repeated to each size. Every measurement has a process and an empty cache
of its own. The library is timed on texts that are already in memory, in batches of a million characters: lines joined
to 64 KiB for text, and each turn or document for rows. `prepare` is timed from the file to the finished folder. Neither
time includes loading the tokenizer.
"""

import argparse
import multiprocessing
import os
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle
from pathlib import Path
from unittest.mock import patch

import tokenizers

from hotloop import preparing
from hotloop.data.fields import BY_NAME, read_contents
from hotloop.data.sources import is_row_file, read_blocks
from hotloop.data.tokenizer import load_tokenizer


def _library(data: Path, spec: str) -> float:
    backend = tokenizers.Tokenizer.from_str(load_tokenizer(spec, []).definition)
    if is_row_file(data):
        rows = (contents for _, contents in read_contents([data], BY_NAME))
        texts = [text for row in rows for _, text in ([("", row)] if isinstance(row, str) else row)]
    else:
        texts = list(read_blocks(data))
    step = max(len(texts) * 2**20 // sum(map(len, texts)), 1)
    start = time.perf_counter()
    for at in range(0, len(texts), step):
        for encoding in backend.encode_batch_fast(texts[at : at + step], add_special_tokens=False):
            encoding.ids  # noqa: B018
    return time.perf_counter() - start


def _prepare(data: Path, spec: str) -> tuple[float, float]:
    """Seconds, and the process's peak memory in MB, mapped files included."""
    with tempfile.TemporaryDirectory(dir=data.parent) as scratch:
        os.environ["HOTLOOP_CACHE"] = scratch
        with patch.object(preparing, "load_tokenizer", return_value=load_tokenizer(spec, [])):
            start = time.perf_counter()
            preparing.prepare(data, out=Path(scratch, "out"), tokenizer=spec)
            return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def _apart(function: Callable, *arguments: object) -> object:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def _repeat(sample: Path, target: Path, megabytes: float) -> None:
    lines = cycle(line + b"\n" for line in sample.read_bytes().splitlines())
    with target.open("wb") as file:
        written = 0
        while written < megabytes * 1e6:
            written += file.write(next(lines))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sample", type=Path)
    parser.add_argument("--megabytes", type=float, nargs="+", default=[10, 100])
    parser.add_argument("--tokenizer", default="gpt2")
    parser.add_argument("--repeats", type=int, default=3, help="the two take turns, and medians are printed")
    parser.add_argument("--library", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    for megabytes in options.megabytes:
        with tempfile.TemporaryDirectory() as folder:
            data = Path(folder, options.sample.name)
            _repeat(options.sample, data, megabytes)
            ours, theirs = [], []
            for _ in range(options.repeats):
                ours.append(_apart(_prepare, data, options.tokenizer))
                theirs += [_apart(_library, data, options.tokenizer)] if options.library else []
        seconds = statistics.median(each for each, _ in ours)
        line = (
            f"{megabytes:g} MB: {seconds:.2f} s, {megabytes / seconds:.1f} MB/s, peak {max(x for _, x in ours):.0f} MB"
        )
        if theirs:
            alone = statistics.median(theirs)
            line += f"; the library {alone:.2f} s; {alone / seconds:.0%} of its speed"
        print(line, flush=True)


if __name__ == "__main__":
    main()
