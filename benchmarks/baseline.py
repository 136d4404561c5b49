"""The baseline: GPT-2 as one writes it in plain PyTorch, with every usual means of speed.

That is torch.compile, bf16 autocast, fused attention, fused AdamW, and a vocabulary padded to a multiple of 128.
Parameters have transformers' names, so that both systems can start from the same weights.
"""

from collections.abc import Mapping
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hotloop.model.config import ModelConfig


class Block(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width, bias = config.width, config.bias
        self.config = config
        self.ln_1, self.ln_2 = (nn.LayerNorm(width, config.epsilon, bias=bias) for _ in range(2))
        self.attn = nn.ModuleDict(
            {"c_attn": nn.Linear(width, 3 * width, bias), "c_proj": nn.Linear(width, width, bias)}
        )
        self.mlp = nn.ModuleDict(
            {"c_fc": nn.Linear(width, 4 * width, bias), "c_proj": nn.Linear(4 * width, width, bias)}
        )

    def forward(self, x: Tensor) -> Tensor:
        config, rate = self.config, self.config.dropout * self.training
        qkv = self.attn["c_attn"](self.ln_1(x)).chunk(3, -1)
        q, k, v = (part.unflatten(-1, (config.heads, -1)).transpose(1, 2) for part in qkv)
        mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=rate, is_causal=True).transpose(1, 2).flatten(2)
        x = x + F.dropout(self.attn["c_proj"](mixed), rate)
        return x + F.dropout(self.feed_forward(x), rate)

    def feed_forward(self, x: Tensor) -> Tensor:
        before = self.mlp["c_fc"](self.ln_2(x))
        return self.mlp["c_proj"](F.gelu(before, approximate="none" if self.config.exact_gelu else "tanh"))


class Baseline(nn.Module):
    def __init__(self, config: ModelConfig, weights: Mapping[str, Tensor], padded: bool = True) -> None:
        super().__init__()
        self.config = config
        self.wte = nn.Embedding(config.padded_vocabulary if padded else config.vocabulary, config.width)
        self.wpe = nn.Embedding(config.context, config.width)
        self.h = nn.Sequential(*(Block(config) for _ in range(config.layers)))
        self.ln_f = nn.LayerNorm(config.width, config.epsilon, bias=config.bias)
        state = {name: value.t() if name.startswith("h.") else value for name, value in weights.items()}
        state["wte.weight"] = F.pad(state["wte.weight"], (0, 0, 0, self.wte.num_embeddings - config.vocabulary))
        self.to(weights["wte.weight"]).load_state_dict(state)

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        """The mean loss. Both arguments are (rows, length)."""
        x = self.wte(tokens) + self.wpe(torch.arange(tokens.shape[1], device=tokens.device))
        x = self.ln_f(self.h(F.dropout(x, self.config.dropout * self.training)))
        return F.cross_entropy(F.linear(x, self.wte.weight).flatten(0, 1), targets.flatten(), ignore_index=-1)


class Transformers(nn.Module):
    """transformers' GPT-2 as `folder` describes it, behind the same interface."""

    def __init__(self, folder: Path, weights: Mapping[str, Tensor]) -> None:
        import transformers

        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
        self.model.transformer.load_state_dict(weights)

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        logits = self.model(tokens, use_cache=False).logits
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=-1)
