"""How far each system gets in how much time: 124M, 32,768 tokens a step, on the corpus of `benchmarks.corpus`.

    python -m benchmarks.learning [--runs NAME...] [--json FILE]

Every run follows its own schedule to the end, and is validated only there.
"""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.corpus import write_corpus
from benchmarks.measure import machine, measure

MUON = {"optimizer": "muon"}
RUNS = {
    "baseline": ("compiled", {"optimizer": "adamw", "lr": 6e-4, "steps": 1200}),
    "adamw": ("hotloop", {"optimizer": "adamw", "lr": 6e-4, "steps": 530}),
    "muon": ("hotloop", MUON | {"steps": 500}),
    "muon-fp8": ("hotloop", MUON | {"steps": 500, "precision": "fp8"}),
} | {
    f"{precision}-seed-{seed}": ("hotloop", MUON | {"steps": 720, "precision": precision, "seed": seed})
    for seed in (0, 1)
    for precision in ("bf16", "fp8")
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokenizer", default="gpt2")
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--json", type=Path, default=Path("learning.json"), help="default: %(default)s")
    arguments = parser.parse_args()
    results = {"machine": machine(), "runs": {}}
    print(f"{results['machine']}\n\n{'run':<14}{'steps':>7}{'seconds':>9}{'val loss':>10}{'skipped':>9}")
    with tempfile.TemporaryDirectory() as folder:
        training, validation = map(str, write_corpus(Path(folder)))
        common = {"size": "124m", "batch_tokens": 32768, "tokenizer": arguments.tokenizer, "val": validation}
        for name in arguments.runs:
            system, options = RUNS[name]
            result = measure(system, training, common | options | {"val_every": options["steps"]})
            results["runs"][name] = result.metrics
            loss = result.metrics[-1]["val_loss"]
            print(f"{name:<14}{options['steps']:7}{result.seconds:9.1f}{loss:10.4f}{result.skipped:9}", flush=True)
            arguments.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
