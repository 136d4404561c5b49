"""The tasks of `hotloop eval`. Each turns local files into passages, and their scores into figures."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from hotloop.data.batches import target_count
from hotloop.data.corpus import Corpus
from hotloop.data.encoding import encode_each
from hotloop.data.examples import Examples
from hotloop.data.loading import load_data
from hotloop.data.rows import Row, read_rows
from hotloop.data.sources import TEST, find_files, split_validation
from hotloop.data.tokenizer import Tokenizer
from hotloop.errors import UserError
from hotloop.inference.options import Evaluation
from hotloop.inference.scoring import Passage, Scores
from hotloop.words import counted

Score = Callable[[Iterable[Passage], int], Iterator[Scores]]
Shown = Callable[..., Iterable[Scores]]  # the same, with a progress bar: (passages, their number, top)
Figures = dict[str, Any]
Measured = tuple[float, int, int, str]  # the total loss, of how many tokens and bytes, and the protocol


def continuation(before: list[int], ids: list[int], text: str, context: int) -> Passage:
    """`ids` are those of `text` by itself. What does not fit the context is cut from the start of `before`."""
    if not 0 < len(ids) <= context:
        raise UserError(f"A continuation must have 1 to {context:,} tokens, not {len(ids):,}: {text[:40]!r}.")
    return Passage((before + ids)[-context - 1 :], len(ids))


def evaluate(score: Score, tokenizer: Tokenizer, longest: int, data: Sequence[Path], options: Evaluation) -> Figures:
    context = options.context or longest
    if context > longest:
        raise UserError(f"--context {context} is more than the model's {longest:,} tokens. Lower it.")

    def shown(passages: Iterable[Passage], total: int, top: int = 0) -> Iterable[Scores]:
        return tqdm(score(passages, top), "Evaluating", total, leave=False, disable=None)

    task = {"perplexity": _perplexity, "lambada": _lambada, "hellaswag": _hellaswag}[options.task]
    return task(shown, tokenizer, context, find_files(data), options)


def _exp(loss: float) -> float:
    return math.exp(min(loss, 700))  # JSON has no infinity


def _perplexity(score: Shown, tokenizer: Tokenizer, context: int, data: Sequence[Path], options: Evaluation) -> Figures:
    held_out = split_validation(data)[1]
    tests = split_validation(data, TEST)[1]
    loaded = load_data(held_out or tests or data, tokenizer, context, options.fields)
    if isinstance(loaded, Examples):
        total, tokens, size, protocol = _answers(score, tokenizer, loaded, options)
    else:
        total, tokens, size, protocol = _windows(score, tokenizer, context, loaded, options)
    return {
        "loss": total / tokens,
        "perplexity": _exp(total / tokens),
        "bits_per_byte": total / math.log(2) / size if size else None,
        "tokens": tokens,
        "protocol": ("the validation files only; " if held_out else "the test files only; " if tests else "")
        + protocol,
    }


def _total_loss(scores: Iterable[Scores]) -> float:
    return -sum(float(each.logprobs.sum(dtype=np.float64)) for each in scores)


def _answers(score: Shown, tokenizer: Tokenizer, examples: Examples, options: Evaluation) -> Measured:
    if options.stride:
        raise UserError("--stride has no effect on examples, which are scored whole. Leave it out.")
    rows, tokens, size = min(examples.rows, options.limit or examples.rows), 0, 0

    def answers() -> Iterator[Passage]:
        nonlocal tokens, size
        for ids, supervised in map(examples.read, range(rows)):
            for start, stop in np.flatnonzero(np.diff(supervised, prepend=False, append=False)).reshape(-1, 2).tolist():
                tokens, size = tokens + stop - start, size + tokenizer.count_bytes(ids[start:stop])
                yield Passage(ids[:stop], stop - start)

    total = _total_loss(score(answers(), rows))
    return (
        total,
        tokens,
        size,
        f"the answers of {counted(rows, 'example')}, each with its end-of-text; {examples.counts}",
    )


def _windows(score: Shown, tokenizer: Tokenizer, context: int, corpus: Corpus, options: Evaluation) -> Measured:
    stride = options.stride or context
    if stride > context:
        raise UserError(f"--stride {stride} would skip tokens between windows of {context:,}. Lower it.")
    starts = range(0, max(target_count(corpus) - context, 0) + stride, stride)[: options.limit]
    end = min(starts[-1] + context + 1, len(corpus))

    def window(start: int) -> Passage:
        ids = corpus.read(start, min(start + context + 1, end))
        return Passage(ids, len(ids) - 1 - (context - stride if start else 0))

    total = _total_loss(score(map(window, starts), len(starts)))
    size = sum(tokenizer.count_bytes(corpus.read(at, min(at + (1 << 22), end))) for at in range(1, end, 1 << 22))
    protocol = f"{counted(len(starts), 'window')} of up to {context:,} tokens, stride {stride:,}; "
    return total, end - 1, size, protocol + "every token but the first is scored once"


def _continuations(questions: list[tuple[Row, list[str]]], tokenizer: Tokenizer, context: int) -> list[Passage]:
    """Each question has a text, and then one or more continuations of it."""
    passages, encoded = [], encode_each((text for _, texts in questions for text in texts), tokenizer)
    for row, (_, *endings) in questions:
        with row.blamed():
            if not (before := next(encoded)):
                raise UserError("there is no text to continue. Mend or remove that line.")
            passages += [continuation(before, next(encoded), ending, context) for ending in endings]
    return passages


def _lambada(score: Shown, tokenizer: Tokenizer, context: int, data: Sequence[Path], options: Evaluation) -> Figures:
    questions = []
    for row in islice(read_rows(data, ["text"]), options.limit):
        with row.blamed():
            before, space, word = row.field("text", str).rpartition(" ")
            if not (before and word):
                raise UserError("the text must end with a word, after a space. Mend or remove that line.")
        questions.append((row, [before, space + word]))
    passages = _continuations(questions, tokenizer, context)
    scored = list(zip(passages, score(passages, len(passages), 1), strict=True))
    correct = sum(scores.top_ids[:, 0].tolist() == passage.ids[-passage.scored :] for passage, scores in scored)
    return {
        "accuracy": correct / len(scored),
        "examples": len(scored),
        "correct": correct,
        "perplexity": _exp(-sum(float(scores.logprobs.sum()) for _, scores in scored) / len(scored)),
        "protocol": "split at the last space; correct if every token of the last word is the likeliest; "
        "perplexity is per word",
    }


def _hellaswag(score: Shown, tokenizer: Tokenizer, context: int, data: Sequence[Path], options: Evaluation) -> Figures:
    questions, examples = [], []
    for row in islice(read_rows(data, ["ctx"]), options.limit):
        with row.blamed():
            before, endings = row.field("ctx", str), row.field("endings", list)
            if not (before and endings and all(isinstance(ending, str) for ending in endings)):
                raise UserError("'ctx' must be text, and 'endings' a list of texts. Mend or remove that line.")
            label = str(row.fields.get("label", "")).removesuffix(".0")  # as pandas may write it
            if label not in map(str, range(len(endings))):
                raise UserError(f"the label {label!r} names no ending. The test split has none: use val.")
        questions.append((row, [before, *(f" {ending}" for ending in endings)]))
        examples.append((len(endings), int(label)))
    passages = _continuations(questions, tokenizer, context)
    scores = iter(score(passages, len(passages)))
    choices = [([each.logprobs for each in islice(scores, count)], label) for count, label in examples]
    by_mean, by_sum = (
        sum(int(np.argmax([float(combine(ending)) for ending in endings])) == label for endings, label in choices)
        for combine in (np.mean, np.sum)
    )
    return {
        "accuracy": by_mean / len(examples),
        "examples": len(examples),
        "correct": by_mean,
        "accuracy_unnormalised": by_sum / len(examples),
        "protocol": "ctx, a space and each ending; the one with the least mean loss a token is chosen "
        "(unnormalised: the least total)",
    }
