"""`hotloop.load`, and the model that it returns."""

import os
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, overload

import torch

from hotloop.checkpoint.source import Source
from hotloop.data.chat_template import render, turn_ends
from hotloop.data.encoding import encode_each
from hotloop.data.sources import Paths, as_list
from hotloop.errors import DeviceError, UserError
from hotloop.inference import evaluation
from hotloop.inference.decoder import Decoder
from hotloop.inference.engine import Engine
from hotloop.inference.options import Evaluation, Loading, Sampling
from hotloop.inference.request import Piece, Question, Request
from hotloop.inference.scoring import Passage, Scorer, Scores
from hotloop.model.gpt2 import GPT2
from hotloop.model.layout import MATRICES, parameter_shapes
from hotloop.model.parameters import Parameters
from hotloop.ops.choice import choose_decoding_ops, choose_ops, choose_precision
from hotloop.ops.integers import round_to_8_bits
from hotloop.runtime.context import Context

Prompt = str | Sequence[int]  # text, or token ids

_MOST_CHARACTERS_A_TOKEN = 256  # longer prompts are refused without being tokenised


def load(model: str | os.PathLike[str], **options: Any) -> "Model":
    """`model` is a run folder, a Hugging Face folder or name, or a file of nanoGPT or llm.c.

    `options` are those of the commands.
    """
    return Model(Source(model), Loading.of(options))


class Model:
    """A GPT-2 on a device, with its tokenizer. Threads may share it: their texts are then generated together."""

    def __init__(self, source: Source, options: Loading) -> None:
        if options.precision == "fp8":
            raise UserError("--precision fp8 is for training only. Leave it out.")
        self.source, self._options, self._lock = source, options, threading.RLock()
        self._context = Context(options.device, checked=not options.graph)
        dtype = choose_precision(self._context.facts, options.precision)
        stored = source.config()
        self.tokenizer = source.tokenizer(stored, options.tokenizer).with_plain_end(options.plain_end_of_text)
        tensors = source.tensors(stored)
        exact = options.gelu == "exact" if options.gelu else stored.exact_gelu
        self.config = config = replace(stored, exact_gelu=exact, bias=True)  # as every export has them, if only zeros
        tensors |= {name: torch.zeros(shape) for name, shape in parameter_shapes(config).items() if name not in tensors}
        with self._on_device():
            ops = choose_ops(self._context, dtype, config.width, config.heads, options.backend, config.mlp_width)
            parameters = Parameters(config, ops, trainable=False)
            if options.weight_bits == 8:  # for every path, so that evaluation measures what generation uses
                matrices = tuple(f"{name}.weight" for name in MATRICES)
                tensors |= {name: round_to_8_bits(x.float()) for name, x in tensors.items() if name.endswith(matrices)}
            parameters.load(tensors)
            self._gpt2 = GPT2(ops, config, parameters.weights(training=False))

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        try:
            with self._lock, self._context, torch.inference_mode(False), torch.no_grad():  # the tuner needs autograd
                yield
        except torch.OutOfMemoryError as error:
            raise UserError("The GPU ran out of memory. Use a smaller model, or to generate, fewer --slots.") from error

    @cached_property
    def _engine(self) -> Engine:
        ops = choose_decoding_ops(self._gpt2.ops, self._gpt2.weights.layers, self._options.weight_bits == 8)
        return Engine(Decoder(self._gpt2, ops, self.tokenizer.size, self._options.slots))

    @cached_property
    def _scorer(self) -> Scorer:
        return Scorer(self._gpt2)

    @overload
    def generate(self, prompt: str, **options: Any) -> str: ...

    @overload
    def generate(self, prompt: Sequence[Prompt], **options: Any) -> list[str]: ...

    def generate(self, prompt: str | Sequence[Prompt], **options: Any) -> str | list[str]:
        """The continuation alone, or a list of them. `options` are those of `hotloop generate`.

        A model with a chat template answers a text as a user's message, unless `raw` is set.
        """
        texts = [piece.text for piece in self.complete([prompt] if isinstance(prompt, str) else prompt, **options)]
        return texts[0] if isinstance(prompt, str) else texts

    def stream(self, prompt: Prompt, **options: Any) -> Iterator[str]:
        """The same continuation, in pieces as it is made."""
        return (piece.text for _, piece in self.pieces([prompt], Sampling.of(options)) if piece.text)

    def complete(self, prompts: Sequence[Prompt], **options: Any) -> list[Piece]:
        """For each prompt, its continuation's `text`, `tokens` and `finish_reason`."""
        pieces = self.pieces(prompts, Sampling.of(options))
        gathered: list[list[Piece]] = [[] for _ in prompts]
        for index, piece in pieces:
            gathered[index].append(piece)
        return [Piece.joined(each) for each in gathered]

    def score(self, contexts: Sequence[str], continuations: Sequence[str]) -> list[float]:
        """The log-probability of each continuation after its context."""
        are_lists = isinstance(contexts, list | tuple) and isinstance(continuations, list | tuple)
        if not are_lists or len(contexts) != len(continuations):
            raise UserError("score takes two lists of equal length: the contexts, and their continuations.")
        if not all(isinstance(text, str) for text in (*contexts, *continuations)):
            raise UserError("score takes texts as contexts and continuations.")
        encoded = (encode_each(texts, self.tokenizer) for texts in (contexts, continuations))
        passages = [
            evaluation.continuation(before or self._empty_prompt(), ids, text, self.config.context)
            for before, ids, text in zip(*encoded, continuations, strict=True)
        ]
        return [float(scores.logprobs.sum(dtype=float)) for scores in self.scores(passages)]

    def evaluate(self, data: Paths, **options: Any) -> dict[str, Any]:
        """The figures of `hotloop eval --json`, whose options these are."""
        files = [Path(path).expanduser() for path in as_list(data)]
        with self._on_device():
            score = self._scorer.score
            return evaluation.evaluate(score, self.tokenizer, self.config.context, files, Evaluation.of(options))

    # The rest is what the above, the command line and the server are built from.

    def warm_up(self) -> None:
        """Compiles, tunes and captures now what generating would on first use. Not while texts are being generated."""
        with self._on_device():
            self._engine.decoder.warm_up()

    @property
    def tokens_a_pass(self) -> int:
        """How many tokens of prompts `step` reads at once, while the texts being generated wait."""
        with self._on_device():
            return self._engine.decoder.packer.most_tokens

    def _empty_prompt(self) -> list[int]:
        if self.tokenizer.end_of_text is None:
            raise UserError("The prompt is empty, and this tokenizer has no end-of-text to start from. Give some text.")
        return [self.tokenizer.end_of_text]

    def ids(self, prompt: Prompt) -> list[int]:
        """Checked to be a prompt that the model can read."""
        return self.ids_of_each([prompt])[0]

    def ids_of_each(self, prompts: Sequence[Prompt]) -> list[list[int]]:
        """The same, with the texts tokenised together on all cores."""
        texts = encode_each((x for x in prompts if isinstance(x, str) and not self._is_hopeless(x)), self.tokenizer)
        return [self._checked(prompt, texts) for prompt in prompts]

    def _is_hopeless(self, prompt: Prompt) -> bool:
        return len(prompt) > _MOST_CHARACTERS_A_TOKEN * self.config.context

    def _checked(self, prompt: Prompt, texts: Iterator[list[int]]) -> list[int]:
        context, size = self.config.context, self.tokenizer.size
        if not isinstance(prompt, str | list | tuple):
            raise UserError(f"A prompt is text or a list of token ids, not {type(prompt).__name__}.")
        hopeless = self._is_hopeless(prompt)
        ids = [] if hopeless else next(texts) if isinstance(prompt, str) else list(prompt)
        if hopeless or len(ids) > context:
            length = "far more" if hopeless else f"{len(ids):,}"
            raise UserError(f"The model's context is {context:,} tokens, and the prompt has {length}. Shorten it.")
        if not isinstance(prompt, str) and not all(type(token) is int and 0 <= token < size for token in ids):
            raise UserError(f"Token ids must be whole numbers from 0 to {size - 1:,}.")
        return ids or self._empty_prompt()

    def answers(self, prompt: Prompt, sampling: Sampling) -> bool:
        """Whether the prompt is taken as a message, not as the start of a text."""
        return isinstance(prompt, str) and bool(self.tokenizer.chat_template) and not sampling.raw

    def requests(
        self,
        prompts: Iterable[list[int]],
        sampling: Sampling,
        deliver: Callable[[int, Piece], object],
        top: int | None = None,
    ) -> list[Request]:
        """For prompts from `ids`. Once submitted, each calls `deliver` with its index and its pieces."""
        made: list[Request] = []
        copies: Counter[tuple[int, ...]] = Counter()
        for index, ids in enumerate(prompts):
            own = partial(deliver, index)
            made.append(Request(ids, sampling, self.tokenizer, self.config.context, own, copies[tuple(ids)], top))
            copies[tuple(ids)] += 1
        return made

    def step(self, new: Iterable[Request] = ()) -> bool:
        """Submits `new`, and takes all requests a little further. Returns whether there is more to do."""
        with self._on_device():
            for request in new:
                self._engine.submit(request)
            self._engine.step()
            return self._engine.busy

    def pieces(self, prompts: Sequence[Prompt], sampling: Sampling) -> Iterator[tuple[int, Piece]]:
        """Each piece as it is made, with its prompt's index. Bad prompts are refused at once."""
        if not isinstance(prompts, list | tuple):
            raise UserError(f"Prompts must be in a list, not {type(prompts).__name__}.")
        if prompts and isinstance(prompts[0], int):
            raise UserError("Each prompt of token ids is a list of its own, as in [[1, 2]].")
        checked: list[list[int]] = []
        for number, prompt in enumerate(prompts, 1):
            try:
                if isinstance(prompt, str) and self.answers(prompt, sampling):
                    checked.append(Question(self.ids(render(self.tokenizer, [{"role": "user", "content": prompt}]))))
                else:
                    checked.append(self.ids(prompt))
            except UserError as error:
                raise UserError(f"Prompt {number:,}: {error}" if len(prompts) > 1 else str(error)) from error
        if any(self.answers(prompt, sampling) for prompt in prompts):
            sampling = replace(sampling, stop=(*sampling.stops, *turn_ends(self.tokenizer)))
        made: deque[tuple[int, Piece]] = deque()
        return self._drive(self.requests(checked, sampling, lambda *each: made.append(each)), made)

    def _drive(self, requests: list[Request], made: deque[tuple[int, Piece]]) -> Iterator[tuple[int, Piece]]:
        try:
            self.step(requests)
            unfinished = len(requests)
            while unfinished:
                while not made:
                    self.step()
                index, piece = made.popleft()
                if piece.finish_reason == "error":
                    raise DeviceError("Generating was cut short by an error in another call on this model.")
                unfinished -= piece.finish_reason is not None
                yield index, piece
        finally:
            for request in requests:
                request.finished = True

    def scores(self, passages: Iterable[Passage], top: int = 0) -> list[Scores]:
        with self._on_device():
            return list(self._scorer.score(passages, top))
