"""Each op of `hotloop.functional`, forward and backward, beside eager PyTorch, `torch.compile` and other peers.

    python -m benchmarks.library [--cases NAME...] [--sizes NAME...] [--json FILE]

It needs a GPU, and `pip install liger-kernel`. Each cell has two times: replayed in a CUDA graph, which is the GPU's
own, and called from Python in a loop, where the host may be the slower one.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import hotloop
from benchmarks.library_cases import CASES, SIZES, Function
from hotloop.functional.devices import KERNELS
from hotloop.runtime.tuner import time_in_turns

_SETS = 3  # of inputs, taken in turn, so that large ones do not stay in L2
_UNCAPTURABLE = {("linear_cross_entropy", "liger")}  # it waits for the GPU

_functions: dict[tuple[str, str], dict[str, Function]] = {}  # in a worker


def functions(name: str, size: str) -> dict[str, Function]:
    if (name, size) not in _functions:
        case = CASES[name]
        compiled = torch.compile(case.plain, dynamic=False)
        _functions[name, size] = {"hotloop": case.ours, "eager": case.plain, "compile": compiled} | case.peers
    return _functions[name, size]


def inputs_of(name: str, size: str) -> tuple[list[Tensor], Tensor]:
    """And a gradient for the output."""
    inputs = [x.requires_grad_(x.is_floating_point()) for x in CASES[name].inputs(*SIZES[size])]
    with torch.no_grad():
        return inputs, torch.randn_like(CASES[name].ours(*inputs))


def both_ways(function: Function, sets: list[tuple[list[Tensor], Tensor]]) -> None:
    kept = []  # so that each set writes to memory of its own
    for inputs, d_out in sets:
        out = function(*inputs)
        kept += [out, torch.autograd.grad(out, [x for x in inputs if x.requires_grad], d_out.to(out.dtype))]


def from_python(runs: Sequence[Callable[[], object]], repeats: int, rounds: int = 5) -> list[float]:
    """The median microseconds of each. They take turns, after one call that prepares."""
    times: list[list[float]] = [[] for _ in runs]
    for run in runs:
        run()
    for _ in range(rounds):
        for run, own in zip(runs, times, strict=True):
            torch.cuda.synchronize()
            began = time.perf_counter()
            for _ in range(repeats):
                run()
            torch.cuda.synchronize()
            own.append(1e6 * (time.perf_counter() - began) / repeats)
    return [statistics.median(own) for own in times]


def peak_gib(run: Callable[[], object]) -> float:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return (torch.cuda.max_memory_allocated() - before) / 2**30


def compile_all(name: str, sizes: list[str]) -> None:
    """Workers do this side by side, which would spoil the tuner's timings. So those are thrown away."""
    with tempfile.TemporaryDirectory() as os.environ["HOTLOOP_CACHE"], hotloop.Context():
        for size in sizes:
            sets = [inputs_of(name, size)]
            for peer, function in functions(name, size).items():
                if peer != "eager":
                    both_ways(function, sets)
                    torch.cuda.empty_cache()
    KERNELS.clear()


def measure(name: str, size: str, cache: str) -> dict[str, Any]:
    os.environ["HOTLOOP_CACHE"], case = cache, CASES[name]
    with hotloop.Context():
        sets = [inputs_of(name, size) for _ in range(_SETS if case.least_bytes else 1)]
        runs = {peer: partial(both_ways, function, sets) for peer, function in functions(name, size).items()}
        slow = max(from_python(list(runs.values()), 1, 1)) > 8000
        python = dict(zip(runs, from_python(list(runs.values()), *((3, 3) if slow else (20, 5))), strict=True))
        gib = {peer: peak_gib(run) / len(sets) for peer, run in runs.items()}
        torch.cuda.empty_cache()
        graph = time_in_turns({peer: run for peer, run in runs.items() if (name, peer) not in _UNCAPTURABLE})
    torch.cuda.empty_cache()
    times = {peer: (graph.get(peer, python[peer]) / len(sets), python[peer] / len(sets)) for peer in runs}
    return {
        "case": name,
        "size": size,
        "times": times,
        "gib": gib,
        "bytes": case.least_bytes and case.least_bytes(*sets[0]),
    }


def bandwidth() -> float:
    """Bytes a microsecond, read and written by a large copy."""
    source, target = torch.randn(2, 1 << 28, device="cuda")
    return 2 * source.nbytes / from_python([lambda: target.copy_(source)], 20)[0]


def line(result: dict[str, Any], limit: float) -> str:
    times = dict(result["times"])
    cells = [f"{peer} {graph:,.0f}/{python:,.0f}" for peer, (graph, python) in times.items()]
    ours = times.pop("hotloop")
    ratios = "/".join(f"{min(each[way] for each in times.values()) / ours[way]:.2f}" for way in range(2))
    if result["bytes"]:
        cells.append(f"{result['bytes'] / ours[0] / limit:.0%} of bandwidth")
    if "entropy" in result["case"]:
        cells.append("GiB " + " ".join(f"{gib:.2f}" for gib in result["gib"].values()))
    return f"{result['case']:<25}{result['size']:<6}{ratios:<11}" + ", ".join(cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--json", type=Path, default=Path("library.json"))
    arguments = parser.parse_args()
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["benchmarks.library_cases", "torch._dynamo"])
    workers = {name: ProcessPoolExecutor(1, processes) for name in arguments.cases}
    failures = {name: worker.submit(compile_all, name, arguments.sizes) for name, worker in workers.items()}
    failures = {name: future.exception() for name, future in failures.items()}
    results, limit = [], workers[arguments.cases[0]].submit(bandwidth).result()
    print(
        f"A copy moves {limit / 1000:,.0f} GB/s. Ratios to the best peer, and microseconds: in a graph / from Python."
    )
    with tempfile.TemporaryDirectory() as cache:
        for name, worker in workers.items():
            for size in arguments.sizes:
                future = worker.submit(measure, name, size, cache)
                if error := failures[name] or future.exception():
                    print(f"{name:<25}{size:<6}failed: {error!r:.300}", flush=True)
                    continue
                results.append(future.result())
                print(line(results[-1], limit), flush=True)
    arguments.json.write_text(json.dumps({"bytes_per_microsecond": limit, "results": results}, indent=1))


if __name__ == "__main__":
    main()
