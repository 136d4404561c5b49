"""Spells a conversation as the texts that a model reads and the texts that it learns to write."""

import json
from functools import lru_cache

from hotloop.data.chat_template import render, turn_ends
from hotloop.data.fields import SHOWN, Messages
from hotloop.data.tokenizer import Tokenizer
from hotloop.errors import UserError

MOST_MESSAGES = 1000

# An answer starts a line, so that it has no leading space and seldom shares a token with its prompt.
_TEMPLATE = r"""{% for message in messages %}
{{- message['role'] | capitalize + ':\n' + message['content'] }}
{{- END if message['role'] == 'assistant' else '\n\n' -}}
{% endfor %}
{{- 'Assistant:\n' if add_generation_prompt else '' -}}
"""
_HOLE = "\0"

Chain = list[str]  # a prompt, its answer, what is added to make the next prompt, its answer...


def end_of_text(tokenizer: Tokenizer) -> int:
    if tokenizer.end_of_text is None:
        raise UserError(
            "Examples need an end-of-text token to end with, and this tokenizer has none. "
            "Give it one with --add-token '<|endoftext|>', or use plain text files."
        )
    return tokenizer.end_of_text


class Prompter:
    """By the tokenizer's chat template, or by hotloop's if it has none."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        end_of_text(tokenizer)
        self.marker = tokenizer.marker
        ours = _TEMPLATE.replace("END", json.dumps(tokenizer.end_name))
        self.template = tokenizer.chat_template or ours
        self._is_ours = self.template.strip() == ours.strip()
        self._tokenizer = tokenizer.with_template(self.template)
        self._ends = [self.marker, *turn_ends(tokenizer)]
        self._outline = lru_cache(256)(self._find_outline)
        self._pair = self._outline(("user", "assistant")) if self._is_ours else None

    def chains(self, messages: Messages) -> list[Chain]:
        """One chain, unless the template rewrites earlier turns. None if there is no answer, or a turn is blank."""
        if self._pair and len(messages) == 2:  # a short cut for the usual row
            (asker, prompt), (answerer, answer) = messages
            answer = answer.removesuffix(self.marker)
            if asker == "user" and answerer == "assistant" and prompt.strip() and answer.strip():
                return [[self._pair[0].format(prompt), answer + self.marker]]
        if len(messages) > MOST_MESSAGES:
            raise UserError(f"it has {len(messages):,} messages, and the limit is {MOST_MESSAGES:,}. Split it.")
        answered = len(messages)
        while answered and messages[answered - 1][0] != "assistant":
            answered -= 1
        roles, texts = [], []
        for role, content in messages[:answered]:
            text = content.removesuffix(self.marker) if role in ("assistant", SHOWN) else content
            if not text.strip() and role != "system":
                return []
            roles.append(role)
            texts.append(text)
        if not (self._is_ours and answered):
            return self._render(list(zip(roles, texts, strict=True)))
        # Rendering takes longer than tokenising, and our template only copies the contents.
        return [[part.format(*texts) for part in self._outline(tuple(roles))]]

    def _find_outline(self, roles: tuple[str, ...]) -> Chain:
        """The chain for these roles, with {0}, {1}... for their contents."""
        (chain,) = self._render([(role, f"{_HOLE}{at}{_HOLE}") for at, role in enumerate(roles)])
        escaped = (part.replace("{", "{{").replace("}", "}}").split(_HOLE) for part in chain)
        return ["".join(f"{{{x}}}" if at % 2 else x for at, x in enumerate(parts)) for parts in escaped]

    def _render(self, turns: Messages) -> list[Chain]:
        messages = [{"role": "assistant" if role == SHOWN else role, "content": text} for role, text in turns]
        chains: list[Chain] = []
        history = ""
        for at in (at for at, (role, _) in enumerate(turns) if role == "assistant"):
            prompt = render(self._tokenizer, messages[:at])
            whole = render(self._tokenizer, messages[: at + 1], add_generation_prompt=False)
            if not (prompt and whole.startswith(prompt) and len(whole) > len(prompt)):
                raise UserError(
                    "the model's chat template does not put the answer after its prompt. "
                    "Remove the template from the model's folder, and hotloop uses its own."
                )
            answer = whole[len(prompt) :]
            ends = [answer.rindex(end) + len(end) for end in self._ends if end in answer]
            answer = answer[: max(ends)] if ends else answer + self.marker
            if chains and prompt.startswith(history) and prompt != history:
                chains[-1] += [prompt[len(history) :], answer]
            else:
                chains.append([prompt, answer])
            history = prompt + answer
        return chains
