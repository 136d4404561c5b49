"""The figures that a run shows."""

import logging
from contextlib import closing

import pytest

from hotloop.runtime.device import Facts
from hotloop.training.options import Options
from hotloop.training.parallel import Group
from hotloop.training.progress import Progress
from hotloop.training.recipe import resolve
from hotloop.training.resume import Standing


@pytest.fixture
def line_on(text_file, caplog):
    def line(name):
        recipe, _ = resolve(text_file, Options(size="124m", tokenizer="bytes", steps=100))
        with (
            caplog.at_level(logging.INFO, "hotloop"),
            closing(Progress(recipe, Facts(name, 90), Group(), Standing())) as progress,
        ):
            progress.show({"step": 10, "loss": 3.25, "tokens": 4_000_000, "seconds": 10.0})
        return caplog.messages[-1]

    return line


def test_unknown_gpu_gets_speed_and_time_left_but_no_utilisation(line_on):
    assert line_on("NVIDIA H100 PCIe") == "step 10/100: loss 3.2500, 400,000 tokens/s, 01:30 left"


@pytest.mark.parametrize(("name", "peak"), [("NVIDIA H100 80GB HBM3", 989e12), ("NVIDIA A100-SXM4-80GB", 312e12)])
def test_utilisation_is_a_share_of_that_gpus_own_peak(line_on, name, peak):
    weights, causal_attention = 12 * 12 * 768**2 + 257 * 768, 12 * 1024 * 768
    assert f"400,000 tokens/s ({400_000 * 6 * (weights + causal_attention) / peak:.0%} of" in line_on(name)
