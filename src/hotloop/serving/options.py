"""The options of `hotloop serve`."""

from dataclasses import dataclass

from hotloop.options import Checked, option


@dataclass(frozen=True, kw_only=True)
class Serving(Checked):
    host: str = option("server", str, "default: 127.0.0.1, which only this machine can reach", "127.0.0.1")
    port: int = option("server", int, "default: 8000; 0 takes a free one", 8000, least=0, most=65535)
