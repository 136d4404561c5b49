"""Files of Hugging Face repositories."""

import re
from pathlib import Path

from hotloop.errors import UserError

_SHORT_NAMES = {"gpt2": "openai-community/gpt2", "distilgpt2": "distilbert/distilgpt2"}


class AbsentFileError(UserError):
    """The hub has answered that it has no such file."""


def is_hub_name(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)) and not name.endswith(".json")


def fetch(repository: str, file: str) -> Path:
    """A cached copy is used without touching the network."""
    import huggingface_hub as hub

    repository = _SHORT_NAMES.get(repository, repository)
    try:
        path = hub.try_to_load_from_cache(repository, file)
        if path is None:
            # With no network the download retries for a long time. This request fails at once.
            hub.get_hf_file_metadata(hub.hf_hub_url(repository, file), timeout=10)
            path = hub.hf_hub_download(repository, file)
    except Exception as error:  # the classes depend on the HTTP library, which differs between hub releases
        absent = isinstance(error, hub.errors.HfHubHTTPError) and error.response.status_code == 404
        raise (AbsentFileError if absent else UserError)(
            f"Cannot fetch {file} of '{repository}' from Hugging Face ({type(error).__name__}): "
            "check the name and the network."
        ) from error
    if not isinstance(path, str):  # the cache remembers that too
        raise AbsentFileError(f"'{repository}' has no {file} on Hugging Face: check the name.")
    return Path(path)
