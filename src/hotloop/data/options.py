"""The options that say how data is read, and those of `hotloop prepare`."""

from dataclasses import dataclass
from typing import Any

from hotloop.data.fields import Fields
from hotloop.options import Checked, option


@dataclass(frozen=True, kw_only=True)
class FieldOptions(Checked):
    text_field: str | None = option("data", str, "the field of a row that holds plain text; default: text")
    prompt_field: str | None = option("data", str, "default: prompt, instruction or question")
    completion_field: str | None = option("data", str, "default: completion, output, response or answer")

    @property
    def fields(self) -> Fields:
        return Fields(self.text_field, self.prompt_field, self.completion_field)


@dataclass(frozen=True, kw_only=True)
class MarkerOptions(Checked):
    plain_end_of_text: bool | None = option(
        "data", bool, "read <|endoftext|> in data and prompts as text, not as the token; default: as the model does"
    )


@dataclass(frozen=True, kw_only=True)
class Preparing(MarkerOptions, FieldOptions):
    tokenizer: str | None = option("data", str, "a Hugging Face name, a path, bytes, chars or bpe:N; default: gpt2")
    val: Any = option("data", list, "validation data; default: the files of DATA that are named val")
