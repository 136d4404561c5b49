"""How far each system gets in how much time, at 124M.

    python -m benchmarks.learning [--runs NAME...] [--prose FILE...] [--json FILE]

The runs take 32,768 tokens a step from the corpus of `benchmarks.corpus`. Each follows its own schedule to the end, and
is validated only there. With --prose, both optimizers also get equal time on those files, with every default.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.corpus import write_corpus
from benchmarks.measure import Contender, Measurement, machine

RUNS = {
    "baseline": ("compiled", {"optimizer": "adamw", "lr": 6e-4, "steps": 1200}),
    "muon": ("hotloop", {"steps": 560}),
    "muon-fp8": ("hotloop", {"steps": 560, "precision": "fp8"}),
} | {
    f"{precision}-seed-{seed}": ("hotloop", {"steps": 720, "precision": precision, "seed": seed})
    for seed in (0, 1)
    for precision in ("bf16", "fp8")
}
PROSE_RUNS = {"prose-adamw": {"optimizer": "adamw", "steps": 840}, "prose-muon": {"optimizer": "muon", "steps": 600}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokenizer", default="gpt2")
    parser.add_argument("--runs", nargs="*", choices=RUNS, default=list(RUNS))
    parser.add_argument("--prose", nargs="+", metavar="FILE")
    parser.add_argument("--json", type=Path, default=Path("learning.json"), help="default: %(default)s")
    arguments = parser.parse_args()
    results: dict[str, Any] = {"machine": machine(), "runs": {}}
    print(
        f"{results['machine']}\n\n{'run':<14}{'steps':>7}{'tokens/s':>10}{'seconds':>9}{'val loss':>10}{'skipped':>9}"
    )

    def measure(name: str, system: str, data: Any, options: dict[str, Any]) -> None:
        result = Contender(system, data, {"size": "124m", "tokenizer": arguments.tokenizer} | options).measure()
        speed = f"{options['steps']:7}{result.tokens_per_second:10.0f}{result.seconds:9.1f}"
        print(f"{name:<14}{speed}{result.val_loss:10.4f}{result.skipped:9}", flush=True)
        if name.startswith("muon") and (baseline := results["runs"].get("baseline")):
            goal = Measurement(baseline, gib=0)
            reached = f"reached {goal.seconds / result.seconds:.2f} times sooner"
            print(f"    The baseline's loss was {reached if result.val_loss <= goal.val_loss else 'NOT reached'}.")
        results["runs"][name] = result.metrics
        arguments.json.write_text(json.dumps(results))

    with tempfile.TemporaryDirectory() as folder:
        training, validation = map(str, write_corpus(Path(folder)))
        for name in arguments.runs:
            system, options = RUNS[name]
            measure(name, system, training, options | {"batch_tokens": 32768, "val": validation, "val_every": 10**6})
    for name, options in PROSE_RUNS.items() if arguments.prose else ():
        measure(name, "hotloop", arguments.prose, options)


if __name__ == "__main__":
    main()
