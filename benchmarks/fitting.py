"""What little memory, checkpoints and the distributed path cost, through the command. Needs a GPU to itself.

python -m benchmarks.fitting DATA [--cases NAME...] [--model FOLDER]
"""

import argparse
import statistics
import tempfile
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.generation import write_random_model
from benchmarks.measure import first_steps


class Case(NamedTuple):
    options: dict[str, Any]
    steps: int  # after which the run is killed
    gib: float | None = None  # left free on the GPU. The run's CUDA context counts against it
    torchrun: bool = False


LARGE = {"from": None, "batch_tokens": 131072, "val": "none", "steps": 100}
SMALL = {"size": "124m", "batch_tokens": 32768, "val": "none", "steps": 1000, "optimizer": "adamw"}
CASES = {
    "resident": Case(LARGE, 3),
    "offload": Case(LARGE | {"offload": True}, 3),
    "24-gib": Case(LARGE, 3, gib=24),
    "12-gib": Case(LARGE, 3, gib=12),
    "plain": Case(SMALL, 120),
    "one-rank": Case(SMALL, 120, torchrun=True),
    "checkpoints": Case(SMALL | {"save_every": 100}, 290),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="a text file")
    parser.add_argument("--tokenizer", default="gpt2")
    parser.add_argument("--model", help="to fine-tune; default: 1558M with random weights")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = arguments.model
        for name in arguments.cases:
            case, options = CASES[name], CASES[name].options | {"tokenizer": arguments.tokenizer}
            if "from" in options:
                model = options["from"] = model or write_random_model(Path(folder), "1558m", arguments.tokenizer)
            torch.cuda.empty_cache()
            spare = int(torch.cuda.mem_get_info()[0] - case.gib * 2**30) if case.gib else 0
            ballast = torch.empty(spare, dtype=torch.uint8, device="cuda")
            _, lines = first_steps(arguments.data, options, case.steps, torchrun=case.torchrun)
            del ballast
            spans = [later["seconds"] - line["seconds"] for line, later in pairwise(lines)]
            usual = statistics.median(spans[len(spans) // 3 :])
            figures = f"{name}: {options['batch_tokens'] / usual:,.0f} tokens/s"
            if every := options.get("save_every"):
                lost = [sum(spans[at - 2 : at + 89]) - 91 * usual for at in range(every, case.steps, every)]
                figures += f"; each checkpoint cost {' and '.join(f'{x:.2f}' for x in lost)} s"
            print(figures, flush=True)


if __name__ == "__main__":
    main()
