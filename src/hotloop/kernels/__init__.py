"""The GPU kernels, in Triton and Gluon. Each file has its kernels first and their launchers after."""

from pathlib import Path

SOURCES = tuple(Path(__file__).parent.rglob("*.py"))  # when one changes, the tuner's timings are stale
