"""Starting the server. All that can be refused is refused before the wait for the model."""

import gc
import logging
from collections.abc import Callable
from importlib.util import find_spec
from typing import TYPE_CHECKING

from hotloop.errors import UserError
from hotloop.serving import access
from hotloop.serving.options import Serving

if TYPE_CHECKING:
    from hotloop.inference.model import Model

log = logging.getLogger("hotloop")

_EXTRA = ("starlette", "uvicorn", "pydantic", "jinja2")
_SECONDS_TO_FINISH = 10  # for the answers under way, after Ctrl-C or SIGTERM


def serve(load: Callable[[], "Model"], options: Serving) -> None:
    """Returns or raises when a signal ends the server."""
    if missing := [name for name in _EXTRA if not find_spec(name)]:
        raise UserError(f"The server needs {', '.join(missing)}. In hotloop's folder, run: pip install '.[serve]'.")
    key = access.read_key()
    with access.listen(options, key) as listener:
        import uvicorn

        from hotloop.serving.app import Api

        model = load()
        model.warm_up()
        api = Api(model, options, key)
        config = uvicorn.Config(
            api.app,
            lifespan="on",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_graceful_shutdown=_SECONDS_TO_FINISH,
        )
        gc.freeze()  # a full collection would walk all of PyTorch's objects, while every stream waits
        log.info(f"Serving {api.name} at {access.url(listener)}/v1, {'with' if key else 'without'} an API key.")
        uvicorn.Server(config).run([listener])
