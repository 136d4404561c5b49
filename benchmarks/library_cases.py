"""The ops of `hotloop.functional`, each with its peers and its inputs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from hotloop import functional as hf

VOCABULARY, LENGTH = 50257, 1024
SIZES = {"124M": (32768, 768), "1558M": (8192, 1600), "small": (1024, 768)}  # tokens and width

Function = Callable[..., Tensor]


@dataclass(frozen=True)
class Case:
    ours: Function
    plain: Function
    inputs: Callable[[int, int], list[Tensor]]
    peers: dict[str, Function] = field(default_factory=dict)  # beside eager and compiled PyTorch
    least_bytes: Callable[[list[Tensor], Tensor], int] | None = None  # from inputs and output, if memory bounds it


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16, scale: float = 1.0) -> Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda").mul_(scale)


def ids(tokens: int) -> Tensor:
    return torch.randint(VOCABULARY, (tokens,), device="cuda")


def passes(count: int) -> Callable[[list[Tensor], Tensor], int]:
    return lambda inputs, out: count * out.nbytes


def liger(name: str, *arguments: object) -> Tensor:
    from liger_kernel.ops.experimental.embedding import LigerEmbeddingFunction
    from liger_kernel.transformers import functional

    if name == "embedding":
        return LigerEmbeddingFunction.apply(*reversed(arguments))
    return getattr(functional, f"liger_{name}")(*arguments)


def embedding(dtype: torch.dtype) -> Case:
    return Case(
        hf.embedding,
        F.embedding,
        lambda tokens, width: [ids(tokens), normal(VOCABULARY, width, dtype=dtype)],
        {"liger": partial(liger, "embedding")},
        lambda inputs, out: 3 * out.nbytes + inputs[1].nbytes,
    )


def layer_norm(dtype: torch.dtype) -> Case:
    return Case(
        lambda x, weight, bias: hf.layer_norm(x, weight.shape, weight, bias),
        lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias),
        lambda tokens, width: [normal(*shape, dtype=dtype) for shape in [(tokens, width), (width,), (width,)]],
        {"liger": lambda *inputs: liger("layer_norm", *inputs, 1e-5)},
        passes(5),
    )


def gelu(form: str) -> Case:
    functions = (partial(each.gelu, approximate=form) for each in (hf, F))
    return Case(*functions, lambda tokens, width: [normal(tokens, 4 * width)], least_bytes=passes(5))


def linear_gelu(form: str) -> Case:
    return Case(
        partial(hf.linear_gelu, approximate=form),
        lambda *inputs: F.gelu(F.linear(*inputs), approximate=form),
        lambda tokens, width: [normal(tokens, width), normal(4 * width, width, scale=0.03), normal(4 * width)],
    )


def packed_heads(tokens: int, width: int) -> list[Tensor]:
    """As a model has them: views of one linear layer's output."""
    return list(normal(tokens // LENGTH, LENGTH, 3, width // 64, 64).permute(2, 0, 3, 1, 4))


def separate_heads(size: int, tokens: int, width: int) -> list[Tensor]:
    return [normal(tokens // LENGTH, width // size, LENGTH, size) for _ in range(3)]


def attention(inputs: Callable[[int, int], list[Tensor]], **options: float) -> Case:
    def plain(*tensors: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(*tensors, **options)

    def cudnn(*tensors: Tensor) -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return plain(*tensors)

    return Case(partial(hf.attention, **options), plain, inputs, {"cudnn": cudnn})


def three_steps(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    future = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).triu(1)
    return (q @ k.mT * q.shape[3] ** -0.5).masked_fill(future, -torch.inf).softmax(3) @ v


def product(dtype: torch.dtype) -> Case:
    """The Gram matrices of a stack, in the shape that Muon has."""
    return Case(
        partial(hf.batched_matmul, transpose_b=True),
        lambda a, b: a @ b.mT,
        lambda tokens, width: [normal(tokens // LENGTH, width, 4 * width, dtype=dtype) for _ in range(2)],
    )


CASES = {
    "embedding": embedding(torch.bfloat16),
    "embedding, fp32": embedding(torch.float32),
    "layer_norm": layer_norm(torch.bfloat16),
    "layer_norm, fp32": layer_norm(torch.float32),
    "add": Case(hf.add, torch.add, lambda *shape: [normal(*shape), normal(*shape)], least_bytes=passes(3)),
    "gelu, tanh": gelu("tanh"),
    "gelu, exact": gelu("none"),
    "dropout": Case(
        *(partial(each.dropout, p=0.1) for each in (hf, F)), lambda *shape: [normal(*shape)], {}, passes(4)
    ),
    "cast": Case(
        lambda x: hf.cast(x, torch.bfloat16),
        lambda x: x.bfloat16(),
        lambda *shape: [normal(*shape, dtype=torch.float32)],
        least_bytes=passes(6),
    ),
    "linear_gelu, tanh": linear_gelu("tanh"),
    "linear_gelu, exact": linear_gelu("none"),
    "batched_matmul": product(torch.bfloat16),
    "batched_matmul, fp16": product(torch.float16),
    "batched_matmul, fp32": product(torch.float32),
    "attention": attention(packed_heads, is_causal=True),
    "attention, contiguous": attention(partial(separate_heads, 64), is_causal=True),
    "attention, dropout": attention(packed_heads, is_causal=True, dropout_p=0.1),
    "attention, not causal": attention(packed_heads),
    "attention, head size 128": attention(partial(separate_heads, 128), is_causal=True),
    "attention, three steps": Case(
        lambda *tensors: hf.attention(*tensors, is_causal=True, need_weights=True)[0], three_steps, packed_heads
    ),
    "linear_cross_entropy": Case(
        hf.linear_cross_entropy,
        lambda x, table, targets: F.cross_entropy(F.linear(x, table), targets),
        lambda tokens, width: [normal(tokens, width), normal(VOCABULARY, width, scale=0.02), ids(tokens)],
        {"liger": partial(liger, "fused_linear_cross_entropy")},
    ),
}
