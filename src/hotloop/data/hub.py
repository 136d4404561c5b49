"""The files of a Hugging Face model or tokenizer, in a folder or on the hub."""

import json
import logging
import re
from pathlib import Path
from typing import Any

from hotloop.data.reading import read_blocks, reading
from hotloop.errors import UserError

log = logging.getLogger("hotloop")

_SHORT_NAMES = {"gpt2": "openai-community/gpt2", "distilgpt2": "distilbert/distilgpt2"}
_RELEASED_FILES = ("config.json", "model.safetensors", "tokenizer.json")  # all that matters of those two


def is_hub_name(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)) and not name.endswith((".json", ".pt", ".bin"))


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads("".join(read_blocks(path))).items())
    except (ValueError, AttributeError, RecursionError) as error:
        raise UserError(f"{path} is not a JSON object ({error}). Restore it from the model's origin.") from error


class Repository:
    """A folder, given as a `Path`, or a repository on the hub, given by name."""

    def __init__(self, place: Path | str) -> None:
        self.place = place
        self._found_any = self._offline = False

    def find(self, file: str) -> Path | None:
        """A cached file is used without touching the network. If that is down, the cached files are all there is."""
        if isinstance(self.place, Path):
            with reading(self.place):
                return self.place / file if (self.place / file).exists() else None
        try:
            path = self._fetch(_SHORT_NAMES.get(self.place, self.place), file)
        except Exception as error:  # the classes depend on the HTTP library, which differs between hub releases
            failure = f"Cannot fetch {file} of '{self.place}' from Hugging Face ({type(error).__name__})"
            if not self._found_any:
                raise UserError(f"{failure}: check the name and the network.") from error
            log.warning(f"{failure}. Using only the files that are in the cache.")
            self._offline, path = True, None
        self._found_any |= path is not None
        return path

    def json(self, file: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        return read_json(path) if (path := self.find(file)) else {}

    def _fetch(self, name: str, file: str) -> Path | None:
        import huggingface_hub as hub

        if name in _SHORT_NAMES.values() and file not in _RELEASED_FILES:
            return None
        path = hub.try_to_load_from_cache(name, file)
        if path is None and not self._offline:
            try:
                # With no network the download retries for a long time. This request fails at once.
                hub.get_hf_file_metadata(hub.hf_hub_url(name, file), timeout=10)
            except hub.errors.HfHubHTTPError as error:
                if error.response.status_code == 404:
                    return None
                raise
            path = hub.hf_hub_download(name, file)
        return Path(path) if isinstance(path, str) else None  # the cache also remembers absent files
