"""Models, steps, batches and measures that several test files share."""

import json
import math

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.numpy import load_file

from hotloop.checkpoint.huggingface import write_description, write_weights
from hotloop.data.batches import IGNORE, Batch
from hotloop.data.tokenizer_sources import load_tokenizer
from hotloop.model.config import ModelConfig
from hotloop.model.gpt2 import GPT2
from hotloop.model.layout import parameter_shapes
from hotloop.model.parameters import Parameters
from hotloop.ops.twin import TwinOps
from hotloop.options import flag
from hotloop.runtime.context import Context
from hotloop.training.optimizer import Optimizer
from hotloop.training.step import Step

SMALL = ModelConfig(layers=2, heads=2, width=16, context=50, vocabulary=65)
UNUSUAL = {"inner": 48, "scale_by_layer": True, "tied": False}  # what few GPT-2 configurations ask for
QUICK_RUN = {
    "layers": 1,
    "heads": 2,
    "width": 32,
    "context": 32,
    "tokenizer": "bytes",
    "batch_tokens": 128,
    "device": "cpu",
}


def twin(dtype=torch.float64, seed=0):
    return TwinOps(Context("cpu", seed=seed), dtype)


def random_weights(config):
    """Unlike in a fresh model, biases are not zero, gains are not one, and attention is far from uniform."""
    generator = torch.Generator().manual_seed(1)
    weights = {}
    for name, shape in parameter_shapes(config).items():
        noise = torch.randn(shape, generator=generator)
        weights[name] = noise / math.sqrt(config.width) if len(shape) == 2 else 0.1 * noise + name.endswith("weight")
    return weights


def build_parameters(ops, config, weights=None, fp8=False, one_pass=False, offload=False):
    parameters = Parameters(config, ops, fp8, one_pass, offload=offload)
    parameters.load(weights or random_weights(config))
    return parameters


def build_model(ops, config, weights=None):
    return GPT2(ops, config, build_parameters(ops, config, weights).weights())


def logits(model, tokens, positions):
    """(tokens, vocabulary), in the masters' precision, and not shifted."""
    table = model.weights.head.master[: model.config.vocabulary]
    return model.hidden(tokens, positions).to(table.dtype) @ table.T


def write_model(folder, config, weights=None):
    """A Hugging Face folder with the byte tokenizer."""
    write_description(folder, config, load_tokenizer("bytes", []))
    write_weights(folder, weights or random_weights(config), step=0)
    return folder


class Trainer:
    """A step that takes `rows` windows, `micro_rows` at a time."""

    def __init__(
        self,
        ops,
        config,
        rows,
        micro_rows=None,
        weights=None,
        weight_decay=0.1,
        clip=1.0,
        muon=False,
        fp8=False,
        defer=False,
        recompute=False,
        offload=False,
    ):
        self.parameters = build_parameters(ops, config, weights, fp8, micro_rows in (None, rows), offload)
        optimizer = Optimizer(self.parameters, weight_decay, clip, muon)
        self.step = Step(optimizer, rows * config.context, (micro_rows or rows) * config.context, defer, recompute)

    def train(self, batch, rate=0.0, muon_rate=None):
        """The loss and the gradient norm."""
        return self.step.train(batch, rate, rate if muon_rate is None else muon_rate).read()

    def weights(self):
        return self._copy(self.step.parameters().master)

    def gradients(self):
        return self._copy(self.parameters.gradient)

    def _copy(self, buffer):
        wide = self.parameters.wide
        return {name: view.to("cpu", wide, copy=True) for name, view in buffer.named().items()}


def random_batch(config, rows, seed=0, supervised=None):
    """`supervised` says, for each row, how many of its first targets count."""
    tokens, targets = np.random.default_rng(seed).integers(config.vocabulary, size=(2, rows, config.context))
    positions = np.tile(np.arange(config.context), (rows, 1))
    if supervised:
        targets[positions >= np.array(supervised)[:, None]] = IGNORE
    return Batch(np.stack([tokens, positions, targets]).reshape(3, -1).astype(np.int32), int((targets >= 0).sum()))


def baseline_loss(baseline, batch):
    tokens, _, targets = torch.from_numpy(batch.array).long().view(3, -1, baseline.config.context)
    return baseline(tokens, targets)


def in_our_layout(named):
    """torch.nn.Linear keeps its weight transposed."""
    return {name: value.detach().t() if name.startswith("h.") else value.detach() for name, value in named}


def flat(named):
    return torch.cat([values.flatten() for values in named.values()])


def relative_error(values, exact):
    return ((values.double() - exact).square().sum() / exact.double().square().sum()).sqrt().item()


def assert_same_bits(named, expected):
    torch.testing.assert_close(named, expected, rtol=0, atol=0)


def assert_skips_bad_step(trainer, undisturbed, batches):
    """After a step whose gradient is not finite, `trainer` goes on like one that never met it."""
    first, bad, last = batches
    for each in trainer, undisturbed:
        each.train(first, 1e-3)
    entry = trainer.parameters.master.named()["wpe.weight"][3, 5]
    healthy = entry.clone()
    entry.fill_(math.inf)
    _, norm = trainer.train(bad, 1e-3)
    entry.copy_(healthy)
    assert not math.isfinite(norm)
    assert_same_bits(trainer.weights(), undisturbed.weights())

    # The next update depends on all the rest: the working copies, the moments and the count of updates.
    assert trainer.train(last, 1e-3) == undisturbed.train(last, 1e-3)
    assert_same_bits(trainer.weights(), undisturbed.weights())


def as_flags(options):
    return [word for name, value in options.items() for word in (flag(name), str(value))]


def read_metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def trace(folder):
    """What two equal runs have in common: everything but the time."""
    weights = {name: values.tobytes() for name, values in load_file(folder / "model.safetensors").items()}
    return [line | {"seconds": None} for line in read_metrics(folder)], weights


def last_checkpoint(folder):
    return {path.name: path.read_bytes() for path in max((folder / "checkpoints").iterdir()).glob("*.safetensors")}


def load_in_transformers(name):
    """The model and its tokenizer. No weight may be missing, unexpected or of another shape."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, report = AutoModelForCausalLM.from_pretrained(name, use_safetensors=True, output_loading_info=True)
    assert not any(report.values()), report
    return model, AutoTokenizer.from_pretrained(name)


def transformers_loss(folder, text):
    """The mean loss of `text` in consecutive windows, from nothing but the folder."""
    model, tokenizer = load_in_transformers(folder)
    ids = torch.tensor(tokenizer.encode(text))
    with torch.no_grad():
        logits = [model(window[None]).logits[0] for window in ids[:-1].split(model.config.n_positions)]
    return F.cross_entropy(torch.cat(logits), ids[1:]).item()
