"""The options and the fixed limits of `hotloop serve`."""

from dataclasses import dataclass

from hotloop.options import Checked, option

KEY_VARIABLE = "HOTLOOP_API_KEY"

MOST_CHOICES = 128  # prompts times n, in one request
MOST_RIVALS = 20  # named beside each token
MOST_LOGPROBS = 300_000  # in one answer: each takes memory, and time from all other clients
SECONDS_FOR_BODY = 30


@dataclass(frozen=True, kw_only=True)
class Serving(Checked):
    host: str = option(
        "server", str, f"default: 127.0.0.1, which only this machine can reach; others need {KEY_VARIABLE}", "127.0.0.1"
    )
    port: int = option("server", int, "default: 8000; 0 takes a free one", 8000, least=0, most=65535)
    allow_keyless: bool = option("server", bool, "answer anyone who can reach --host, without an API key", False)
    name: str | None = option("server", str, "the model's name in the API; default: MODEL")
    queue: int = option("server", int, "texts that may be running or waiting; default: 1,024", 1024, least=1)
    max_body_bytes: int = option("server", int, "the largest request; default: 1,048,576", 2**20, least=1)
