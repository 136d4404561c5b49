"""What the model makes of a held-out prompt, to show as training goes."""

from dataclasses import replace

import torch

from hotloop.data.tokenizer import Tokenizer
from hotloop.errors import UserError
from hotloop.inference.decoder import Decoder
from hotloop.inference.engine import Engine
from hotloop.inference.options import Sampling
from hotloop.inference.request import Piece, Request
from hotloop.model.gpt2 import GPT2
from hotloop.model.parameters import Parameters
from hotloop.ops.twin import TwinOps

_NEW_TOKENS = 48
_SHOWN_OF_PROMPT = 160  # characters


def sample(parameters: Parameters, tokenizer: Tokenizer, prompt: list[int]) -> str:
    try:
        whole = _continuation(parameters, tokenizer, prompt)
    except (torch.OutOfMemoryError, UserError):  # training's memory was fitted without a thought for this
        return "No sample is shown: training leaves too little memory for one."
    ending = " (cut off)" if whole.finish_reason == "length" else ""
    return f"Sample: {tokenizer.decode(prompt)[-_SHOWN_OF_PROMPT:]!r}\n     -> {whole.text!r}{ending}"


def _continuation(parameters: Parameters, tokenizer: Tokenizer, prompt: list[int]) -> Piece:
    """Greedy, in plain PyTorch: for so few tokens, compiling the decoding kernels would take longer."""
    ops, config = TwinOps(parameters.ops.context, parameters.ops.dtype), parameters.config
    config = replace(config, context=min(config.context, len(prompt) + _NEW_TOKENS))  # which sizes the cache
    engine = Engine(Decoder(GPT2(ops, config, parameters.weights(training=False)), ops, tokenizer.size, slots=1))
    pieces: list[Piece] = []
    engine.submit(
        Request(prompt, Sampling(max_tokens=_NEW_TOKENS, temperature=0), tokenizer, config.context, pieces.append)
    )
    while engine.busy:
        engine.step()
    return Piece.joined(pieces)
