"""Limits and paddings of the kernels, for code that must know them without importing Triton."""

MAX_WIDTH = 8192  # of a row that one program holds: a norm's, an embedding's, the loss's
MAX_KEYS = 16384  # the same for the softmax of attention in three steps
MAX_TOKENS = 65532 * 64  # of fused attention, whose grid has a program for 64 of them along an axis of 16 bits
LOGITS_AT_ONCE = 16384 * 51200


def padded_tokens(count: int) -> int:
    """Attention pads to whole jobs, so that no kernel needs a mask for its spans or its statistics."""
    return -(-count // 256) * 256


def logit_chunks(tokens: int, vocabulary: int) -> list[slice]:
    """Equal runs of tokens, few enough at a time to bound the memory that their logits take."""
    count = -(-tokens * vocabulary // LOGITS_AT_ONCE)
    size = -(-tokens // (128 * count)) * 128
    return [slice(first, first + size) for first in range(0, tokens, size)]
