"""Turning messages into text with a tokenizer's chat template, under the names that transformers gives to it."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cache, partial
from typing import NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from hotloop.data.tokenizer import Tokenizer
from hotloop.errors import UserError


class _Generation(Extension):
    """`{% generation %}` marks the text that carries loss in transformers. It adds nothing to the text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


@cache
def compiled(template: str) -> Template:
    """A template comes with a model, from anyone, so it runs in Jinja's sandbox."""
    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation])
    jinja.filters["tojson"] = partial(json.dumps, ensure_ascii=False)  # Jinja's own escapes HTML
    helpers = {"raise_exception": _refuse, "strftime_now": lambda pattern: datetime.now().strftime(pattern)}
    try:
        return jinja.from_string(template, helpers)
    except (TemplateError, RecursionError) as error:
        raise UserError(f"The chat template cannot be read ({error}). Mend or remove chat_template.jinja.") from error


def render(tokenizer: Tokenizer, messages: Sequence[Mapping[str, str]], add_generation_prompt: bool = True) -> str:
    """As transformers' `apply_chat_template`, for `tokenizer` to encode. It must have a template."""
    assert tokenizer.chat_template
    template = compiled(tokenizer.chat_template)
    if tokenizer.plain_end:
        messages = [{**message, "content": _swapped(tokenizer, message["content"])} for message in messages]
    names = {"messages": messages, "add_generation_prompt": add_generation_prompt, "tools": None, "documents": None}
    try:
        text = template.render(tokenizer.special_tokens | names)
    except Exception as error:  # a template is a program, and can fail in any way
        raise UserError(f"The model's chat template does not take these messages: {error}") from error
    return _swapped(tokenizer, text) if tokenizer.plain_end else text


def _swapped(tokenizer: Tokenizer, text: str) -> str:
    """Done to the messages and again to the result, this makes tokens of the template's own markers only."""
    name, marker = tokenizer.end_name, tokenizer.marker
    return name.join(part.replace(name, marker) for part in text.split(marker))


def turn_ends(tokenizer: Tokenizer) -> list[str]:
    """The texts that end an answer, apart from end-of-text, which ends any text."""
    end = tokenizer.special_tokens.get("eos_token")
    return [end] if end and end != tokenizer.end_name else []
