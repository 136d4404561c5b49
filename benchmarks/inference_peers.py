"""What hotloop's generating and evaluating are compared with. Both peers take and return ids as (texts, length)."""

from pathlib import Path

import torch
import torch._inductor.config
import torch.nn.functional as F
from torch import Tensor

from benchmarks.baseline import Baseline
from hotloop.checkpoint.source import Source
from hotloop.model.parameters import parameter_shapes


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


class Compiled:
    """The training baseline's weights over a static cache, compiled with coordinate descent, one CUDA graph a token.

    It is always greedy, which is its fastest.
    """

    def __init__(self, name: str | Path, device: torch.device, dtype: torch.dtype) -> None:
        source = Source(name)
        config = source.config()
        tensors = source.tensors(config)
        self._model = Baseline(config, {key: tensors[key] for key in parameter_shapes(config)}).to(device, dtype).eval()
        self._caches: list[Tensor] = []
        torch._inductor.config.coordinate_descent_tuning = True
        self._decode = torch.compile(self._next, mode="reduce-overhead", fullgraph=True, dynamic=False)
        self._loss = torch.compile(self._model, dynamic=False)

    def _next(self, ids: Tensor, positions: Tensor) -> Tensor:
        model, config = self._model, self._model.config
        seen = torch.arange(self._caches[0].shape[2], device=ids.device) <= positions[:, None]
        x = model.wte(ids) + model.wpe(positions)
        for block, keys, values in zip(model.h, self._caches[::2], self._caches[1::2], strict=True):
            qkv = block.attn["c_attn"](block.ln_1(x)).chunk(3, -1)
            q, k, v = (part.unflatten(-1, (config.heads, -1)).transpose(1, 2) for part in qkv)
            keys[:, :, positions], values[:, :, positions] = k, v
            x = x + block.attn["c_proj"](
                F.scaled_dot_product_attention(q, keys, values, seen).transpose(1, 2).flatten(2)
            )
            x = x + block.feed_forward(x)
        return F.linear(model.ln_f(x[:, -1:]), model.wte.weight)[..., : config.vocabulary].argmax(-1)

    def generate(self, ids: Tensor, new: int, top_p: float | None) -> Tensor:
        config, (texts, length) = self._model.config, ids.shape
        shape = (texts, config.heads, length + new, config.width // config.heads)
        if not self._caches or self._caches[0].shape != shape:
            self._caches = [self._model.wte.weight.new_zeros(shape) for _ in range(2 * config.layers)]
            for cache in self._caches:
                torch._dynamo.mark_static_address(cache)
        positions = torch.arange(length + new, device=ids.device)
        made = [self._next(ids, positions[:length])]
        for position in positions[length:-1].split(1):
            made.append(self._decode(made[-1], position).clone())  # the next replay overwrites the graph's result
        return torch.cat(made, 1)

    def loss(self, ids: Tensor) -> Tensor:
        """Only for timing: the vocabulary's padding is inside this softmax."""
        return torch.stack([self._loss(rows, rows.roll(-1, 1)) for rows in ids.split(32)]).mean()


PEERS = {"transformers": Transformers, "compiled": Compiled}
