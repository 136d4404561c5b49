"""Turning messages into a prompt, with the model's chat template and the names that transformers gives to it."""

import json
import logging
from datetime import datetime
from functools import partial
from typing import NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from hotloop.errors import UserError
from hotloop.inference.model import Model

log = logging.getLogger("hotloop")


class _Generation(Extension):
    """`{% generation %}` marks the text that carries loss in training. In a prompt it means nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


class Chat:
    """The template comes with the model, so it runs in Jinja's sandbox."""

    def __init__(self, template: str, special_tokens: dict[str, str], end_of_text: str | None) -> None:
        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
        )
        jinja.filters["tojson"] = partial(json.dumps, ensure_ascii=False)  # Jinja's own escapes HTML
        helpers = {"raise_exception": _refuse, "strftime_now": lambda pattern: datetime.now().strftime(pattern)}
        self._template = jinja.from_string(template, special_tokens | helpers)
        end_of_turn = special_tokens.get("eos_token")
        self.stops = [end_of_turn] if end_of_turn and end_of_turn != end_of_text else []  # the engine knows the latter

    def prompt(self, messages: list[dict[str, str]]) -> str:
        try:
            return self._template.render(messages=messages, add_generation_prompt=True, tools=None, documents=None)
        except Exception as error:  # a template is a program, and can fail in any way
            raise UserError(f"The model's chat template does not take these messages: {error}") from error


def load_chat(model: Model) -> Chat | None:
    token = model.tokenizer.end_of_text
    end_of_text = None if token is None else model.tokenizer.decode([token])
    try:
        if not (template := model.source.chat_template()):
            return None
        usual = dict.fromkeys(("bos_token", "eos_token", "unk_token"), end_of_text) if end_of_text else {}  # GPT-2's
        return Chat(template, usual | model.source.special_tokens(), end_of_text)
    except (UserError, TemplateError) as error:
        log.warning(f"Serving without chat, as the chat template cannot be read. {error}")
        return None
