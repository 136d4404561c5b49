"""Whole steps and whole runs on the kernels. Each new shape is compiled and tuned, so nearly all tests share one."""

import gc
import json
import logging
import subprocess
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch

import hotloop
from benchmarks.measure import command_line
from hotloop.doctor import report
from hotloop.model.config import ModelConfig
from hotloop.ops.choice import choose_ops
from support import (
    UNUSUAL,
    Trainer,
    assert_same_bits,
    assert_skips_bad_step,
    flat,
    random_batch,
    random_weights,
    relative_error,
    trace,
    transformers_loss,
    twin,
)

pytestmark = pytest.mark.gpu

SHAPE = {"layers": 2, "heads": 2, "width": 128, "context": 128}
PLAIN = ModelConfig(**SHAPE, vocabulary=257)
DROPPING = replace(PLAIN, dropout=0.1)
ROWS = 4
RUN = SHAPE | {
    "tokenizer": "bytes",
    "batch_tokens": ROWS * 128,
    "dropout": 0.1,
    "steps": 5,
    "warmup_steps": 5,
    "backend": "kernels",
}

BF16_STEP = torch.finfo(torch.bfloat16).eps
LOSS_ROUNDING = BF16_STEP / 8  # relative. A mean over hundreds of tokens errs by far less than one rounding


@contextmanager
def kernels(config, seed=0):
    with hotloop.Context(seed=seed) as context:
        yield choose_ops(context, torch.bfloat16, config.width, config.heads, backend="kernels")


@pytest.fixture(scope="module")
def train(text_file, tmp_path_factory):
    return lambda **options: hotloop.train(text_file, out=tmp_path_factory.mktemp("run"), **RUN | options)


@pytest.fixture(scope="module", autouse=True)
def first_run(train, tmp_path_factory):
    """Meets an empty cache, and leaves it warm for the tests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOTLOOP_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield train()


def test_empty_and_warm_tuner_cache_give_the_same_bits(first_run, train, caplog):
    with caplog.at_level(logging.INFO, "hotloop"):
        warm = train()
    assert json.loads((first_run.out / "hotloop.json").read_text())["plan"]
    assert "Tuning" not in caplog.text
    assert trace(warm.out) == trace(first_run.out)


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_two_runs_give_the_same_bits(train, optimizer):
    first, second = (trace(train(steps=40, val_every=10, optimizer=optimizer).out) for _ in range(2))
    assert first == second


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_graph_and_eager_steps_give_the_same_bits_while_the_rate_rises(train, optimizer):
    eager, graphed = (trace(train(graph=graph, optimizer=optimizer).out) for graph in (False, True))
    assert len({line["lr"] for line in eager[0]}) > 2
    assert eager == graphed


def test_preparing_a_step_does_not_train():
    batch, rate = random_batch(PLAIN, ROWS), 1e-3
    with kernels(PLAIN) as ops:
        trainer = Trainer(ops, PLAIN, ROWS, weight_decay=0.0)
        before = trainer.weights()
        assert_same_bits(before, random_weights(PLAIN))
        trainer.train(batch, rate)
        moved = flat(trainer.weights()) - flat(before)
    # AdamW moves a weight by just the rate only if its moments and its count of updates start from zero.
    assert moved.abs().median().item() == pytest.approx(rate, rel=1e-2)


def test_masks_differ_between_replays_and_repeat_for_a_seed():
    def figures(seed):
        with kernels(DROPPING, seed) as ops:
            trainer = Trainer(ops, DROPPING, ROWS)
            return [trainer.train(random_batch(DROPPING, ROWS), rate=0.0) for _ in range(3)]

    first = figures(1)
    assert figures(1) == first
    assert len({*first, *figures(2)}) == 6


def one_step(ops, config, rows=ROWS, micro_rows=None):
    """The loss and the gradients."""
    trainer = Trainer(ops, config, rows, micro_rows)
    return trainer.train(random_batch(config, rows))[0], trainer.gradients()


def assert_agree_to_rounding(result, expected, config):
    """Each gradient may be twice as far off as PyTorch's in bf16 is from fp32."""
    (loss, gradients), (expected_loss, expected_gradients) = result, expected
    (_, rounded), (_, exact) = (one_step(twin(dtype), config) for dtype in (torch.bfloat16, torch.float32))
    usual = relative_error(flat(rounded), flat(exact))
    assert loss == pytest.approx(expected_loss, rel=LOSS_ROUNDING)
    for name, gradient in gradients.items():
        allowed = 2 * max(relative_error(rounded[name], exact[name]), usual)
        assert relative_error(gradient, expected_gradients[name]) <= allowed, name


@pytest.mark.parametrize("config", [PLAIN, DROPPING, replace(PLAIN, **UNUSUAL)], ids=["plain", "dropout", "unusual"])
def test_loss_and_gradient_match_the_twin(config):
    with kernels(config) as ops:
        result = one_step(ops, config)
    assert_agree_to_rounding(result, one_step(twin(torch.float32), config), config)


@pytest.mark.parametrize("context", [128, 50])
def test_micro_batches_agree_with_one_batch(context):
    config = replace(DROPPING, context=context)
    with kernels(config) as ops:
        whole = one_step(ops, config)
    with kernels(config) as ops:
        split = one_step(ops, config, micro_rows=ROWS // 2)
    assert_agree_to_rounding(split, whole, config)


def test_step_with_a_gradient_that_is_not_finite_leaves_no_trace():
    with kernels(PLAIN) as ops:
        trainers = (Trainer(ops, PLAIN, ROWS) for _ in range(2))
        assert_skips_bad_step(*trainers, [random_batch(PLAIN, ROWS, seed) for seed in range(3)])


def test_transformers_gives_the_validation_loss(train, text_file, tmp_path):
    text, val = text_file.read_text(encoding="utf-8")[5000:7000], tmp_path / "val.txt"
    val.write_text(text, encoding="utf-8")
    run = train(val=val, steps=60, optimizer="adamw")
    assert run.val_loss < 4  # it starts at log(257) = 5.5
    assert transformers_loss(run.out, text) == pytest.approx(run.val_loss, rel=LOSS_ROUNDING)


def test_head_size_that_the_kernels_lack_falls_back_with_one_warning(train, caplog):
    run = train(width=22, backend="auto")
    assert run.val_loss < 5.5
    (warning,) = (record.message for record in caplog.records if record.levelno >= logging.WARNING)
    assert "plain PyTorch" in warning and "not 11" in warning


def test_doctor_finds_the_kernels_working():
    assert "Kernels     yes" in report()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_run_on_a_gpu_that_is_not_the_current_one(first_run, train):
    with torch.cuda.device(0):
        run = train(device="cuda:1")
        assert torch.cuda.current_device() == 0
    assert run.val_loss == pytest.approx(first_run.val_loss, rel=LOSS_ROUNDING)


def test_micro_batch_with_more_logits_than_32_bits_can_count():
    config = ModelConfig(layers=12, heads=12, width=768, context=1024, vocabulary=50257)
    if torch.cuda.mem_get_info()[1] < 32 * 2**30:
        pytest.skip("needs 32 GiB of GPU memory")

    def step_of_64_windows(micro_rows):
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        with kernels(config) as ops:
            loss, gradients = one_step(ops, config, 64, micro_rows)
        assert torch.cuda.max_memory_allocated() < 30 * 2**30
        return loss, flat(gradients)

    (loss, gradient), (expected_loss, expected_gradient) = step_of_64_windows(64), step_of_64_windows(32)
    assert loss == pytest.approx(expected_loss, rel=LOSS_ROUNDING)
    assert relative_error(gradient, expected_gradient) < 4 * BF16_STEP


def test_eager_run_can_tune(train, tmp_path, monkeypatch):
    monkeypatch.setenv("HOTLOOP_CACHE", str(tmp_path))
    assert train(graph=False).val_loss < 5.5


def test_first_command_tunes_without_a_warning(text_file, tmp_path, monkeypatch):
    monkeypatch.setenv("HOTLOOP_CACHE", str(tmp_path))
    command = command_line("train", text_file, out=tmp_path / "run", **RUN | {"dropout": 0})
    said = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "Tuning" in said and "Warning" not in said
