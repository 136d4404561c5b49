"""The shape of a GPT-2."""

from dataclasses import dataclass

from hotloop.errors import UserError


@dataclass(frozen=True)
class ModelConfig:
    layers: int
    heads: int
    width: int
    context: int
    vocabulary: int
    exact_gelu: bool = False  # GPT-2 was released with the tanh approximation
    bias: bool = True
    dropout: float = 0.0  # on the embeddings, the attention weights and each residual branch
    epsilon: float = 1e-5

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise UserError(
                f"A width of {self.width} cannot be split into {self.heads} heads. Make --width a multiple of --heads."
            )

    @property
    def padded_vocabulary(self) -> int:
        """Rows of the token table. The padding keeps rows of logits aligned, and takes no part in anything."""
        return -(-self.vocabulary // 128) * 128

    @property
    def flops_per_token(self) -> int:
        """Forward and backward, counting only the causal half of attention."""
        return 6 * self.width * (self.layers * (12 * self.width + self.context) + self.vocabulary)
