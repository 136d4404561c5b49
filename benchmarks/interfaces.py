"""Every feature through each of its interfaces, on a small input and on one ten times the usual size.

    python -m benchmarks.interfaces TEXT gsm8k_test.jsonl [--tokenizer PATH] [--device cpu] [--only REGEX] [--json FILE]

The model has random weights: 124M on a GPU, and on a CPU `tiny` with GPT-2's vocabulary, on less data. A total counts
loading, tokenising, validating and saving. For a command it also counts starting Python; the Python rows share one
process, which has PyTorch imported; and the HTTP rows share one server.

"Before" is the time until the first step or token or, where there is none, until the model is loaded. "After" follows
the last step. The rate is over what lies between, or over the total. A job that compiled or tuned a kernel is done
again, and "Cold" has its first total.
"""

import argparse
import gc
import json
import os
import re
import tempfile
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch

import hotloop
from benchmarks.features import Amounts, Bench, Clock, Timing
from benchmarks.generation import write_random_model
from hotloop.files import cache_folder

# Usual are a megabyte of text, the 5,153 passages of LAMBADA, 1,000 pairs and 64 prompts. No size is a round one.
_ON_GPU = {
    "small": Amounts(0.11, 0.11, 7, 0.011, 53, 7, 1),
    "large": Amounts(11.3, 11.3, 71, 11.3, 51_531, 10_007, 641),
}
_ON_CPU = {"small": Amounts(0.11, 0.03, 5, 0.003, 13, 7, 1), "large": Amounts(11.3, 0.23, 17, 0.071, 1_031, 307, 41)}
_COLUMNS = ("Feature", "Interface", "Input", "Total, s", "Before", "After", "Rate", "Cold")


def _kernels_known() -> int:
    """Grows when a kernel is compiled or tuned."""
    compiled = Path(os.environ.get("TRITON_CACHE_DIR") or Path.home() / ".triton" / "cache")
    return len(list(compiled.glob("*"))) + sum(plan.stat().st_size for plan in cache_folder().glob("plans/*.json"))


def _measured(job: Callable[[], Timing], again_if_cold: bool) -> dict[str, Any]:
    try:
        known, timing = _kernels_known(), job()
        if again_if_cold and _kernels_known() != known:
            return job()._asdict() | {"cold": timing.total}
        return timing._asdict()
    except Exception as error:
        traceback.print_exc()
        return {"error": str(error)}
    finally:
        gc.collect()
        torch.cuda.empty_cache()  # a command fits itself into the memory that is free


def _cells(row: dict[str, Any]) -> list[str]:
    if "error" in row:
        return [row["feature"], row["interface"], row["size"], "failed", "", "", "", ""]
    seconds = (row.get(name) for name in ("total", "before", "after", "cold"))
    *parts, cold = ("" if x is None else f"{x:.3f}" if x < 0.1 else f"{x:.2f}" for x in seconds)
    rate = "" if row["rate"] is None else f"{row['rate']:,.0f} {row['unit']}/s"
    return [row["feature"], row["interface"], row["input"], *parts, rate, cold]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("rows", type=Path, help="JSON Lines with question and answer")
    parser.add_argument("--tokenizer", default="gpt2", help="GPT-2's")
    parser.add_argument("--device")
    parser.add_argument(
        "--only", default="", metavar="REGEX", help="is sought in a row's name, as 'train Python large'"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="is written after each row")
    arguments = parser.parse_args()

    context, clock, results = hotloop.Context(arguments.device), Clock(), []
    size, batch_tokens, sizes = ("124m", 7 * 1024, _ON_GPU) if context.on_gpu else ("tiny", 3 * 256, _ON_CPU)
    with tempfile.TemporaryDirectory() as name, ExitStack() as closing:
        folder, device = Path(name), str(context.device)
        model = write_random_model(folder / "model", size, arguments.tokenizer, device, torch.float32)
        bench = Bench(folder, arguments.text, arguments.rows, model, size, batch_tokens, device, closing)
        print(f"{context.facts.name}, {size}, {batch_tokens:,} tokens a step\n")
        print(f"| {' | '.join(_COLUMNS)} |\n{'|---' * len(_COLUMNS)}|", flush=True)
        for feature, job, interfaces in bench.jobs():
            once = feature == "serve"
            for interface, label in product(interfaces, ["any"] if once else sizes):
                if re.search(arguments.only, f"{feature} {interface} {label}"):
                    figures = _measured(partial(job, interface, sizes.get(label)), context.on_gpu and not once)
                    results.append({"feature": feature, "interface": interface, "size": label} | figures)
                    print(f"| {' | '.join(_cells(results[-1]))} |", flush=True)
                    if arguments.json:
                        arguments.json.write_text(json.dumps(results, indent=1))
    print(f"\nThe table took {clock():.0f} s.")
    if any("error" in row for row in results):
        raise SystemExit("Some rows failed.")


if __name__ == "__main__":
    main()
