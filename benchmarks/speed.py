"""Tokens per second of hotloop's real training loop, beside the baseline on the same device.

python -m benchmarks.speed DATA [--cases NAME...] [--json FILE]
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.measure import Contender, Measurement, first_steps, machine


class Case(NamedTuple):
    options: dict[str, Any]
    baseline: str = "compiled"
    precisions: tuple[str, ...] = ("bf16",)


BOTH = ("bf16", "fp8")
CASES = {
    "124m": Case({"size": "124m", "batch_tokens": 32768, "steps": 200}, precisions=BOTH),
    "124m-small-batch": Case({"size": "124m", "batch_tokens": 4096, "steps": 500}, "reduce-overhead", BOTH),
    "774m": Case({"size": "774m", "batch_tokens": 16384, "steps": 30}, precisions=BOTH),
    "350m": Case({"size": "350m", "batch_tokens": 16384, "steps": 40}),
    "1558m": Case({"size": "1558m", "batch_tokens": 8192, "steps": 20}),
    "context-256": Case({"size": "124m", "context": 256, "batch_tokens": 32768, "steps": 60}),
    "context-4096": Case({"size": "124m", "context": 4096, "batch_tokens": 32768, "steps": 50}),
    "odd": Case(
        {"size": "124m", "layers": 7, "heads": 11, "width": 528, "context": 700, "batch_tokens": 9100, "steps": 300}
    ),
    "cpu-124m": Case({"size": "124m", "batch_tokens": 1024, "steps": 10, "device": "cpu"}, "transformers", ("fp32",)),
    "cpu-tiny": Case(
        {"size": "tiny", "batch_tokens": 4096, "steps": 30, "device": "cpu", "tokenizer": "bytes"},
        "transformers",
        ("fp32",),
    ),
    "cpu-tiny-dropout": Case(
        {"size": "tiny", "batch_tokens": 4096, "steps": 12, "device": "cpu", "tokenizer": "bytes", "dropout": 0.1},
        "transformers",
        ("fp32",),
    ),
}


def _row(name: str, system: str, result: Measurement, baseline: Measurement) -> dict[str, Any]:
    gaps = [abs(ours - theirs) for ours, theirs in zip(result.losses, baseline.losses, strict=True)]
    row = {
        "case": name,
        "system": system,
        "tokens/s": round(result.tokens_per_second),
        "ratio": round(result.tokens_per_second / baseline.tokens_per_second, 3),
        "GiB": round(result.gib, 2),
        "last loss": round(result.losses[-1], 3),
        "mean loss gap": round(statistics.mean(gaps), 4),
        "skipped": result.skipped,
    }
    if result is baseline:
        print("\n" + _line(row))
    print(_line(row.values()), flush=True)
    return row | {"metrics": result.metrics}


def _line(cells: Any) -> str:
    return "".join(f"{cell!s:<17}" if index < 2 else f"{cell!s:>14}" for index, cell in enumerate(cells))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="a text file")
    parser.add_argument("--tokenizer", default="gpt2")
    parser.add_argument("--cases", nargs="+", choices=["start", *CASES], default=["start", "124m", "124m-small-batch"])
    parser.add_argument("--json", type=Path, default=Path("speed.json"), help="default: %(default)s")
    arguments = parser.parse_args()
    common = {"tokenizer": arguments.tokenizer, "val": "none", "optimizer": "adamw"}
    results: dict[str, Any] = {"machine": machine(), "rows": []}
    print(results["machine"])

    if "start" in arguments.cases:
        with tempfile.TemporaryDirectory() as caches:
            for state in "empty", "warm":
                seconds, _ = first_steps(
                    arguments.data, {"tokenizer": arguments.tokenizer} | CASES["124m"].options, 1, caches
                )
                results[f"seconds to first step, {state} caches"] = round(seconds, 1)
                print(f"Launch to first step with {state} caches: {seconds:.1f} s", flush=True)

    cases = {name: CASES[name] for name in arguments.cases if name != "start"}
    baselines = {name: Contender(case.baseline, arguments.data, common | case.options) for name, case in cases.items()}
    for contender in baselines.values():  # nothing is timed while anything compiles
        contender.wait_until_ready()
    for name, case in cases.items():
        baseline = baselines[name].measure()
        results["rows"].append(_row(name, case.baseline, baseline, baseline))
        for precision in case.precisions:
            result = Contender("hotloop", arguments.data, common | case.options | {"precision": precision}).measure()
            results["rows"].append(_row(name, f"hotloop {precision}", result, baseline))
    arguments.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
