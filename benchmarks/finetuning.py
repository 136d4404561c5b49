"""Real tokens per second of fine-tuning on rows of questions and answers, beside two loops on padded batches.

    python -m benchmarks.finetuning gsm8k_test.jsonl [--tokenizer PATH] [--peers transformers compiled]

The weights are random and dropout is 0.1. Real tokens are those of prompts and answers; padding does not count.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.generation import write_random_model
from benchmarks.measure import Contender, Measurement, machine
from hotloop.training.options import SIZES, Options
from hotloop.training.recipe import resolve

PEERS = ["transformers", "compiled"]


def _show(system: str, result: Measurement, ours: Measurement) -> None:
    speed, last = result.tokens_per_second, result.metrics[-1]
    print(
        f"{system:<14}{speed:15,.0f}{ours.tokens_per_second / speed:15.2f}"
        f"{last['tokens'] / last['step']:15,.0f}{last['step']:8}{result.losses[0]:12.3f}{result.gib:8.1f}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--tokenizer", default="gpt2")
    parser.add_argument("--size", choices=SIZES, default="124m")
    parser.add_argument("--rows", type=int, default=32, help="in a padded step; default: %(default)s")
    parser.add_argument("--steps", type=int, default=400, help="of hotloop; default: %(default)s")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    arguments = parser.parse_args()
    print(machine())

    with tempfile.TemporaryDirectory() as folder:
        model = write_random_model(Path(folder), arguments.size, arguments.tokenizer)
        options = {"from_": model, "dropout": 0.1, "val": "none"}
        recipe, data = resolve(arguments.data, Options(**options))
        context, examples = recipe.model.context, data.training
        windows = max(round(arguments.rows * len(examples) / examples.rows / context), 1)  # as many real tokens
        options["batch_tokens"] = windows * context

        # Timing leaves out the first of three equal epochs, in which a peer meets every shape of batch.
        padded = options | {"padded_rows": arguments.rows, "steps": 3 * (examples.rows // arguments.rows)}
        peers = {system: Contender(system, arguments.data, padded) for system in arguments.peers}
        for peer in peers.values():  # nothing is timed while anything compiles
            peer.wait_until_ready()
        steps = dict.fromkeys(("steps", "val_every"), arguments.steps)
        ours = Contender("hotloop", arguments.data, options | steps).measure()
        print(
            f"{'system':<14}{'real tokens/s':>15}{'hotloop / it':>15}{'tokens a step':>15}   steps  first loss     GiB"
        )
        _show("hotloop", ours, ours)
        for system, peer in peers.items():
            _show(system, peer.measure(), ours)


if __name__ == "__main__":
    main()
