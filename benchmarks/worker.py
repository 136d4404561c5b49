"""One training run of one system.

Every system starts from the same weights, sees the same rates, and writes the same metrics.jsonl. All see the same
batches too, unless a peer is given examples in padded rows.
"""

import json
import tempfile
import time
from collections.abc import Callable
from functools import cache
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch._dynamo
import torch._functorch.config
from torch import Tensor, nn

import hotloop
from benchmarks.baseline import Baseline, Transformers
from hotloop.checkpoint.huggingface import write_description
from hotloop.data.batches import IGNORE, Batch, validation_batches
from hotloop.data.examples import Examples
from hotloop.data.packing import permutation
from hotloop.data.sources import Paths
from hotloop.model.parameters import Parameters
from hotloop.ops.twin import TwinOps
from hotloop.runtime.context import Context
from hotloop.training.options import Options
from hotloop.training.recipe import Data, Recipe, resolve
from hotloop.training.step import Outcome

Loss = Callable[[Tensor, Tensor], Tensor]


def _peer(system: str, recipe: Recipe, data: Data, context: Context, out: Path) -> tuple[nn.Module, Loss]:
    parameters = Parameters(recipe.model, TwinOps(context, torch.float32))
    if data.weights:
        parameters.load(data.weights)
    else:
        parameters.initialise(recipe.seed)
    weights = parameters.master.named()
    if system == "transformers":
        write_description(out, recipe.model, data.tokenizer)
        peer = Transformers(out, weights).to(context.device)
        return peer, peer
    with context.device:
        model = Baseline(recipe.model, weights)
    return model, torch.compile(model, mode="default" if system == "compiled" else system)


def _padded_batches(examples: Examples, rows: int) -> list[Batch]:
    """Shuffled, an example a row, each batch as wide as its longest. No token sees the padding, which is behind it."""
    batches = []
    for chosen in permutation(examples.rows, 0)[: examples.rows // rows * rows].reshape(-1, rows):
        lengths = examples.lengths[chosen]
        array = np.zeros((3, rows, lengths.max()), np.int32)
        array[2] = IGNORE
        for row, (ids, supervised) in enumerate(map(examples.read, chosen)):
            array[::2, row, : len(ids) - 1] = ids[:-1], np.where(supervised, ids, IGNORE)[1:]
        batches.append(Batch(array.reshape(3, -1), int((array[2] != IGNORE).sum()), int(lengths.sum())))
    return batches


def train_peer(system: str, files: Paths, out: Path, padded_rows: int | None = None, **options: Any) -> None:
    chosen = Options(**options)
    context = Context(chosen.device)
    recipe, data = resolve(files, chosen)
    padded = _padded_batches(data.training, padded_rows) if padded_rows else None
    out.mkdir(parents=True)
    model, loss_of = _peer(system, recipe, data, context, out)
    torch.cuda.empty_cache()
    groups = [
        {"params": [p for p in model.parameters() if p.dim() == 2], "weight_decay": recipe.weight_decay},
        {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)

    def forward(batch: Batch, function: Loss) -> Tensor:
        array = (
            torch.from_numpy(batch.array).long().view(3, *((padded_rows, -1) if padded else (-1, recipe.model.context)))
        )
        tokens, _, targets = (array.pin_memory() if context.on_gpu else array).to(context.device, non_blocking=True)
        for varying in (tokens, targets) if padded else ():  # one compiled program serves every length
            torch._dynamo.maybe_mark_dynamic(varying, 1)
        with torch.autocast(context.device.type, torch.bfloat16, enabled=context.on_gpu):
            return function(tokens, targets)

    def validate() -> float:
        with torch.no_grad():
            batches = list(validation_batches(data.validation, recipe.model.context, min(recipe.rows, 8)))
            total = sum(forward(batch, model.eval()).double() * batch.count for batch in batches)
        model.train()
        return float(total) / sum(batch.count for batch in batches)

    began, tokens, queued = time.perf_counter(), 0, []
    with (out / "metrics.jsonl").open("w", buffering=1) as metrics:
        for step in range(1, recipe.steps + 1):
            batch = padded[(step - 1) % len(padded)] if padded else recipe.batch(data.training, step)
            for group in optimizer.param_groups:
                group["lr"] = recipe.lr * recipe.rate_factor(step)
            loss = forward(batch, loss_of)
            loss.backward()
            norm = nn.utils.clip_grad_norm_(model.parameters(), recipe.clip)
            optimizer.step()
            optimizer.zero_grad()
            tokens += batch.tokens
            queued.append(({"step": step, "tokens": tokens}, Outcome(torch.stack([loss.detach().float(), norm]))))

            # As in hotloop, figures are read a step late, so that the GPU never waits for the host.
            validating = data.validation and (step % recipe.val_every == 0 or step == recipe.steps)
            while len(queued) > (context.on_gpu and 1 < step < recipe.steps and not validating):
                line, outcome = queued.pop(0)
                line |= {"loss": outcome.read()[0], "seconds": time.perf_counter() - began}
                metrics.write(json.dumps(line | ({"val_loss": validate()} if validating and not queued else {})) + "\n")


def run(parent: Connection, system: str, data: Paths, options: dict[str, Any]) -> None:
    """Sends word when it is ready, which for the baseline is once it has compiled, and waits for its turn.

    Then sends the metrics of each step, and the most GiB that PyTorch's allocator held on the GPU.
    """

    @cache
    def await_turn() -> None:
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        parent.send("ready")
        parent.recv()

    if system in ("hotloop", "transformers"):
        await_turn()
    else:
        torch._functorch.config.force_non_lazy_backward_lowering = True
        torch._dynamo.on_compile_end(lambda _: await_turn())
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "run")
        if system == "hotloop":
            hotloop.train(data, out=out, **options)
        else:
            train_peer(system, data, out, **options)
        metrics = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    parent.send((metrics, torch.cuda.max_memory_reserved() / 2**30))
