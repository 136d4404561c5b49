"""The bodies of requests. Each field is honoured, or is a label with no bearing on the answer, or is refused."""

import json
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic_core import from_json

from hotloop.inference.options import LONGEST_STOP, MOST_STOPS, Sampling
from hotloop.serving.errors import ApiError, bad_field
from hotloop.serving.options import MOST_RIVALS

Count = Annotated[int, Field(ge=0, lt=2**31)]
Rivals = Annotated[int, Field(ge=0, le=MOST_RIVALS)]
Stop = Annotated[str, Field(min_length=1, max_length=LONGEST_STOP)]

_PLAINER = {
    "extra_forbidden": "This server does not support that field. Leave it out.",
    "model_type": "Input should be an object",
}


class _Object(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)
    # Fields that are not honoured, each with the value at which it asks for nothing.
    neutral: ClassVar[dict[str, Any]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_idle_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for name, value in cls.neutral.items():
            if given.get(name) not in (None, value):
                raise bad_field(name, f"This server supports only {json.dumps(value)}. Leave it out.")
        return {name: value for name, value in given.items() if value is not None and name not in cls.neutral}


class _StreamOptions(_Object):
    neutral: ClassVar[dict[str, Any]] = {"include_obfuscation": False}
    include_usage: bool = False


class Body(_Object):
    neutral: ClassVar[dict[str, Any]] = {"frequency_penalty": 0, "presence_penalty": 0, "logit_bias": {}}
    model: str | None = None
    n: int = Field(1, ge=1, lt=2**31)
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: Count = 0  # not in OpenAI's API
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop: list[Stop] = Field([], max_length=MOST_STOPS - 1, fail_fast=True)  # a chat may add one
    stream: bool = False
    stream_options: _StreamOptions | None = None
    user: str | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _list_stops(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @model_validator(mode="after")
    def _check_stream(self) -> Self:
        if self.stream_options and not self.stream:
            raise bad_field("stream_options", "It needs stream to be true.")
        return self

    @classmethod
    def parse(cls, raw: bytearray) -> Self:
        try:  # unlike the standard parser, this one refuses lone surrogates, NaN and endless nesting
            return cls.model_validate(from_json(raw, allow_inf_nan=False, cache_strings=False))
        except ValidationError as error:
            first = error.errors(include_input=False, include_url=False)[0]
            path = "".join(f"[{part}]" if isinstance(part, int) else f".{part[:64]}" for part in first["loc"])
            if not path:
                raise ApiError(400, "The body must be a JSON object.") from error
            raise bad_field(path[1:], _PLAINER.get(first["type"], first["msg"])) from error
        except ValueError as error:
            raise ApiError(400, f"The body is not valid JSON: {error}.") from error

    def sampling(self, max_tokens: int, *more_stops: str) -> Sampling:
        return Sampling(
            max_tokens=max_tokens,
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            stop=(*self.stop, *more_stops),
            seed=self.seed,
        )


class CompletionBody(Body):
    neutral = Body.neutral | {"suffix": ""}
    prompt: list[Any] = Field([""], min_length=1)  # `Model.ids` checks each
    max_tokens: Count = 16
    logprobs: Rivals | None = None
    echo: bool = False
    best_of: int | None = None

    @field_validator("prompt", mode="before")
    @classmethod
    def _list_prompts(cls, prompt: Any) -> Any:
        several = isinstance(prompt, list) and not (prompt and isinstance(prompt[0], int))
        return prompt if several else [prompt]

    @model_validator(mode="after")
    def _check_best_of(self) -> Self:
        if self.best_of not in (None, 1, self.n):
            raise bad_field("best_of", "This server does not rank choices. Leave it out.")
        return self


class _Text(_Object):
    type: Literal["text"]
    text: str


class _Message(_Object):
    neutral: ClassVar[dict[str, Any]] = {"tool_calls": [], "annotations": []}
    role: Literal["system", "developer", "user", "assistant"]
    content: list[_Text] = Field(fail_fast=True)
    name: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _list_parts(cls, content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    def plain(self) -> dict[str, str]:
        """As chat templates expect it."""
        role = "system" if self.role == "developer" else self.role
        named = {"name": self.name} if self.name else {}
        return {"role": role, "content": "".join(part.text for part in self.content), **named}


class ChatBody(Body):
    neutral = Body.neutral | {
        "tools": [],
        "tool_choice": "none",
        "functions": [],
        "function_call": "none",
        "response_format": {"type": "text"},
        "modalities": ["text"],
        "service_tier": "auto",
        "store": False,
    }
    messages: list[_Message] = Field(min_length=1, fail_fast=True)
    max_completion_tokens: Count | None = None
    max_tokens: Count | None = None  # its older name
    logprobs: bool = False
    top_logprobs: Rivals = 0
    parallel_tool_calls: bool = True  # there are never any tools
    metadata: dict[str, Any] | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None

    @model_validator(mode="after")
    def _check_pairs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise bad_field("top_logprobs", "It needs logprobs to be true.")
        if self.max_completion_tokens is None:
            self.max_completion_tokens = self.max_tokens
        elif self.max_tokens not in (None, self.max_completion_tokens):
            raise bad_field("max_tokens", "It differs from max_completion_tokens. Give one of them.")
        return self
