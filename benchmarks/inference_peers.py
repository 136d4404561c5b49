"""What hotloop's generating and evaluating are compared with. Both peers take and return ids as (texts, length)."""

from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch
import torch._inductor.config
import torch.nn.functional as F
from torch import Tensor

from benchmarks.baseline import Baseline
from hotloop.checkpoint.source import Source
from hotloop.model.layout import parameter_shapes


class Transformers:
    def __init__(self, name: str | Path, device: torch.device, dtype: torch.dtype) -> None:
        from transformers import AutoModelForCausalLM

        self._model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)

    def generate(self, ids: Tensor, new: int, top_p: float | None) -> Tensor:
        how = {"do_sample": True, "top_p": top_p, "top_k": 0} if top_p else {"do_sample": False}
        options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": new, "min_new_tokens": new} | how
        return self._model.generate(ids, pad_token_id=0, **options)[:, ids.shape[1] :]

    def loss(self, ids: Tensor) -> Tensor:
        return sum(self._model(row, labels=row, use_cache=False).loss for row in ids.split(1)) / len(ids)


def _linear(layer: torch.nn.Linear, x: Tensor) -> Tensor:
    """For one row, the compiler beats cuBLAS with kernels of its own, but writes those only if the bias is apart."""
    return F.linear(x, layer.weight) + layer.bias if x.numel() == x.shape[-1] else layer(x)


def _graphed(work: Callable[[], None]) -> Callable[[], None]:
    work()
    if not torch.cuda.is_initialized():
        return work
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return lambda _=work: graph.replay()  # `work` keeps its tensors alive


class Compiled:
    """The training baseline's weights over a static cache, compiled with coordinate descent, one CUDA graph a token.

    It is always greedy, which is its fastest.
    """

    def __init__(self, name: str | Path, device: torch.device, dtype: torch.dtype) -> None:
        source = Source(name)
        config = source.config()
        tensors = source.tensors(config)
        self._model = Baseline(config, {key: tensors[key] for key in parameter_shapes(config)}).to(device, dtype).eval()
        torch._inductor.config.coordinate_descent_tuning = True
        self._compiled = torch.compile(self._advance, fullgraph=True, dynamic=False)
        self._loss = torch.compile(self._model, dynamic=False)
        self._decoder = cache(self._new_decoder)

    def _next(self, ids: Tensor, positions: Tensor, caches: list[Tensor]) -> Tensor:
        model, config = self._model, self._model.config
        seen = torch.arange(caches[0].shape[2], device=ids.device) <= positions[:, None]
        x = model.wte(ids) + model.wpe(positions)
        for block, keys, values in zip(model.h, caches[::2], caches[1::2], strict=True):
            qkv = _linear(block.attn["c_attn"], block.ln_1(x)).chunk(3, -1)
            q, k, v = (part.unflatten(-1, (config.heads, -1)).transpose(1, 2) for part in qkv)
            keys[:, :, positions], values[:, :, positions] = k, v
            if len(positions) > 1:
                mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
            elif len(ids) > 1:
                mixed = F.scaled_dot_product_attention(q, keys, values, seen)
            else:  # written out, the compiler makes faster kernels for one text than PyTorch's fused attention
                scores = (q.float() * keys).sum(-1).masked_fill(~seen, -torch.inf) * q.shape[-1] ** -0.5
                mixed = (scores.softmax(-1)[..., None] * values).sum(2, keepdim=True).to(x.dtype)
            x = x + _linear(block.attn["c_proj"], mixed.transpose(1, 2).flatten(2))
            x = x + _linear(block.mlp["c_proj"], F.gelu(_linear(block.mlp["c_fc"], block.ln_2(x)), approximate="tanh"))
        logits = F.linear(model.ln_f(x[:, -1:]), model.wte.weight)
        # In two stages, since the compiler would give a whole row's argmax to one multiprocessor.
        real = torch.arange(logits.shape[-1], device=ids.device) < config.vocabulary
        tops, places = logits.where(real, -torch.inf).unflatten(-1, (-1, 128)).max(-1)
        best = tops.argmax(-1, keepdim=True)
        return (128 * best + places.gather(-1, best))[..., 0]

    def _advance(self, ids: Tensor, latest: Tensor, position: Tensor, caches: list[Tensor]) -> None:
        latest.copy_(self._next(latest, position, caches))
        ids.index_copy_(1, position.add_(1), latest)

    def _new_decoder(self, texts: int, length: int, new: int) -> Callable[[Tensor], Tensor]:
        config, table = self._model.config, self._model.wte.weight
        shape = (texts, config.heads, length + new, config.width // config.heads)
        caches = [table.new_zeros(shape) for _ in range(2 * config.layers)]
        ids, position = table.new_zeros(texts, length + new, dtype=torch.long), table.new_zeros(1, dtype=torch.long)
        latest = ids[:, :1].clone()

        def prefill() -> None:
            latest.copy_(self._next(ids[:, :length], torch.arange(length, device=ids.device), caches))
            ids[:, length : length + 1] = latest
            position.fill_(length)

        first, later = _graphed(prefill), _graphed(lambda: self._compiled(ids, latest, position, caches))

        def generate(prompts: Tensor) -> Tensor:
            ids[:, :length] = prompts
            first()
            for _ in range(new - 1):
                later()
            return ids[:, length:]

        return generate

    def generate(self, ids: Tensor, new: int, top_p: float | None) -> Tensor:
        return self._decoder(*ids.shape, new)(ids)

    def loss(self, ids: Tensor) -> Tensor:
        """Only for timing: the vocabulary's padding is inside this softmax."""
        return torch.stack([self._loss(rows, rows.roll(-1, 1)) for rows in ids.split(32)]).mean()


PEERS = {"transformers": Transformers, "compiled": Compiled}
