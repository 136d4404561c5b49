"""The chat format of a served model."""

import logging

from hotloop.data.chat_template import compiled, render, turn_ends
from hotloop.data.tokenizer import Tokenizer
from hotloop.errors import UserError
from hotloop.inference.model import Model

log = logging.getLogger("hotloop")


class Chat:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self.stops = tokenizer, turn_ends(tokenizer)

    def prompt(self, messages: list[dict[str, str]]) -> str:
        return render(self._tokenizer, messages)


def load_chat(model: Model) -> Chat | None:
    if not model.tokenizer.chat_template:
        return None
    try:
        compiled(model.tokenizer.chat_template)
    except UserError as error:
        log.warning(f"Serving without chat. {error}")
        return None
    return Chat(model.tokenizer)
