"""Times `prepare` against the tokenizer library alone: `python -m benchmarks.preparing SAMPLE --megabytes 10 100`.

SAMPLE is a text or JSON Lines file, which is repeated to each size. Every measurement has a process and an empty cache
of its own. The library is timed on the strings that `prepare` tokenises (blocks of text, documents, or prompts in their
template and answers), already in memory, in batches of a million characters. `prepare` is timed from the file to the
finished folder. Neither time includes loading the tokenizer. Processor time is the figure to trust on a busy machine.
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
from typing import Any
from unittest.mock import patch

import tokenizers

from hotloop import preparing
from hotloop.data.fields import BY_NAME, read_contents
from hotloop.data.prompts import Prompter
from hotloop.data.reading import read_blocks
from hotloop.data.sources import is_row_file
from hotloop.data.tokenizer_sources import load_tokenizer


def _timed(work: Callable[[], object]) -> tuple[float, float, float]:
    """Seconds, processor seconds, and the process's peak memory in MB, mapped files included."""
    start, used = time.perf_counter(), time.process_time()
    work()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    return time.perf_counter() - start, time.process_time() - used, peak


def _library(data: Path, spec: str) -> tuple[float, float, float]:
    tokenizer = load_tokenizer(spec, [])
    backend, texts = tokenizers.Tokenizer.from_str(tokenizer.definition), []
    if is_row_file(data):
        prompter = Prompter(tokenizer)
        for _, row in read_contents([data], BY_NAME):
            texts += [row] if isinstance(row, str) else [text for chain in prompter.chains(row) for text in chain]
    else:
        texts += read_blocks(data)
    step = max(len(texts) * 2**20 // sum(map(len, texts)), 1)
    batches = (texts[at : at + step] for at in range(0, len(texts), step))
    encodings = (each for batch in batches for each in backend.encode_batch_fast(batch, add_special_tokens=False))
    return _timed(lambda: sum(len(each.ids) for each in encodings))


def _prepare(data: Path, spec: str) -> tuple[float, float, float]:
    with tempfile.TemporaryDirectory(dir=data.parent) as scratch:
        os.environ["HOTLOOP_CACHE"] = scratch
        with patch.object(preparing, "load_tokenizer", return_value=load_tokenizer(spec, [])):
            return _timed(lambda: preparing.prepare(data, out=Path(scratch, "out"), tokenizer=spec))


def _apart(function: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def repeat(sample: Path, target: Path, megabytes: float) -> None:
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
            repeat(options.sample, data, megabytes)
            ours, theirs = [], []
            for _ in range(options.repeats):
                ours.append(_apart(_prepare, data, options.tokenizer))
                theirs += [_apart(_library, data, options.tokenizer)] if options.library else []
        seconds, used, peak = map(statistics.median, zip(*ours, strict=True))
        line = f"{megabytes:g} MB: {seconds:.2f} s, {used:.2f} processor s, peak {peak:.0f} MB"
        if theirs:
            alone, used_alone, _ = map(statistics.median, zip(*theirs, strict=True))
            line += f"; {alone / seconds:.0%} of the library's speed, {used_alone / used:.0%} by processor time"
        print(line, flush=True)


if __name__ == "__main__":
    main()
