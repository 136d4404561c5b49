"""Draws loss against time from the results of `benchmarks.learning`. Needs matplotlib.

python -m benchmarks.chart learning.json docs/learning.svg
"""

import json
import sys
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from benchmarks.measure import Measurement

LINES = {
    "baseline": ("Compiled PyTorch, AdamW", "#6b6b6b"),
    "muon": ("hotloop, bf16, Muon", "#1f6fb4"),
    "muon-fp8": ("hotloop, FP8, Muon", "#d1540f"),
}
_AVERAGED = 20  # steps


def draw(results: Path, picture: Path) -> None:
    runs = json.loads(results.read_text())["runs"]
    figure = Figure(figsize=(7.5, 3.8), layout="constrained")
    axes = figure.add_subplot(
        xlabel="Seconds of training", ylabel="Loss", ylim=(1.4, 4), title="GPT-2 124M on Python source, one H100"
    )
    for name, (label, colour) in LINES.items():
        run = Measurement(runs[name], gib=0)
        seconds = [line["seconds"] - run.metrics[0]["seconds"] for line in run.metrics]
        averaged = np.array([seconds, run.losses])[:, len(seconds) % _AVERAGED :].reshape(2, -1, _AVERAGED).mean(2)
        axes.plot(*averaged, color=colour, label=f"{label}: {run.val_loss:.3f} after {run.seconds:.1f} s")
        axes.plot(run.seconds, run.val_loss, "o", color=colour)
    axes.axhline(Measurement(runs["baseline"], gib=0).val_loss, color="#6b6b6b", linestyle=":", linewidth=1)
    axes.legend(title="Lines: training loss. Dots: validation loss", frameon=False, alignment="left")
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlim(0)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(picture)


if __name__ == "__main__":
    draw(*map(Path, sys.argv[1:]))
