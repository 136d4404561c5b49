"""Pretrains on llm.c's shards under torchrun, kills the run, and resumes it on another number of processes.

It then evaluates the result, and loads it in transformers. Each process needs a GPU of its own, unless there is none.

pip install transformers
python examples/pretrain.py fineweb10B --out runs/web --ranks 8 4 [other options of hotloop train]
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import psutil
from transformers import AutoModelForCausalLM, AutoTokenizer

parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
parser.add_argument("shards", help="a folder with *_train_*.bin and *_val_*.bin")
parser.add_argument("--out", type=Path, default="runs/web")
parser.add_argument("--ranks", nargs=2, default=["2", "1"], metavar="N", help="before the kill, and after it")
arguments, others = parser.parse_known_args()


def training(ranks: str) -> list[str]:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", ranks]
    return [*torchrun, "-m", "hotloop", "train", arguments.shards, "--out", str(arguments.out), *others]


with psutil.Popen(training(arguments.ranks[0])) as launcher:
    while not any(arguments.out.glob("checkpoints/step-*")):
        if launcher.poll() is not None:
            sys.exit(launcher.returncode)
        time.sleep(0.1)
    for process in launcher, *launcher.children(recursive=True):  # as a power cut would
        process.kill()
print("\nKilled after the first checkpoint. The same command resumes the run.\n", file=sys.stderr)

subprocess.run(training(arguments.ranks[1]), check=True)
subprocess.run([sys.executable, "-m", "hotloop", "eval", arguments.out, arguments.shards, "--limit", "100"], check=True)

model, tokenizer = AutoModelForCausalLM.from_pretrained(arguments.out), AutoTokenizer.from_pretrained(arguments.out)
ids = model.generate(**tokenizer("The", return_tensors="pt"), max_new_tokens=20)
print(f"\nIn transformers: {tokenizer.decode(ids[0])!r}")
