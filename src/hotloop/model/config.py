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
    inner: int | None = None  # the MLP's width, if that is not four times the model's
    scale_by_size: bool = True  # whether attention's scores are divided by the root of the head size
    scale_by_layer: bool = False  # and by the layer's number, from 1
    tied: bool = True  # whether the head is the token table
    embedding_dropout: float | None = None  # these two are set where they differ from `dropout`
    attention_dropout: float | None = None

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise UserError(
                f"A width of {self.width} cannot be split into {self.heads} heads. Make --width a multiple of --heads."
            )

    @property
    def mlp_width(self) -> int:
        return self.inner or 4 * self.width

    def attention_scale(self, layer: int) -> float:
        by_size: float = (self.width // self.heads) ** -0.5 if self.scale_by_size else 1.0
        return by_size / (layer + 1) if self.scale_by_layer else by_size

    @property
    def dropout_rates(self) -> list[float]:
        """For each place where dropout applies, in the order of forward."""
        first, weights = (self.dropout if x is None else x for x in (self.embedding_dropout, self.attention_dropout))
        return [first, *[weights, self.dropout, self.dropout] * self.layers]

    @property
    def padded_vocabulary(self) -> int:
        """Rows of the token table. The padding keeps rows of logits aligned, and takes no part in anything."""
        return -(-self.vocabulary // 128) * 128

    @property
    def flops_per_token(self) -> int:
        """Forward and backward, counting only the causal half of attention."""
        return 6 * self.width * (self.layers * (4 * self.width + 2 * self.mlp_width + self.context) + self.vocabulary)
