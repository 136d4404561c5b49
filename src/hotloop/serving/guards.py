"""What a request must pass before its body is parsed."""

import asyncio
import hmac
import re

from starlette.requests import Request

from hotloop.serving.access import is_loopback
from hotloop.serving.errors import ApiError
from hotloop.serving.options import KEY_VARIABLE, SECONDS_FOR_BODY, Serving


def check_caller(request: Request, options: Serving, key: str | None) -> None:
    if key:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if not hmac.compare_digest(given.strip().encode(), key.encode()) or scheme.lower() != "bearer":
            raise ApiError(401, "Send the server's API key as 'Authorization: Bearer KEY'.", code="invalid_api_key")
    elif not options.allow_keyless:
        # A web page can point its own name at 127.0.0.1 and then read our answers. The browser sends that name.
        host = re.sub(r":\d+$", "", request.headers.get("host", "")).strip("[]").lower()
        if not (is_loopback(host) or host == options.host.lower()):
            raise ApiError(403, f"The Host header must be a loopback address, unless the server has {KEY_VARIABLE}.")


async def read_body(request: Request, limit: int) -> bytearray:
    # Any web page may post a form or plain text here. For JSON the browser asks first, and is never told yes.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError(415, "Send the body as JSON, with 'Content-Type: application/json'.")
    too_large = f"The body is larger than {limit:,} bytes. Send less, or raise the server's --max-body-bytes."
    if int(request.headers.get("content-length", 0)) > limit:
        raise ApiError(413, too_large)
    body = bytearray()
    try:
        async with asyncio.timeout(SECONDS_FOR_BODY):
            async for chunk in request.stream():
                body += chunk
                if len(body) > limit:
                    raise ApiError(413, too_large)
    except TimeoutError as error:
        raise ApiError(408, f"The body did not arrive within {SECONDS_FOR_BODY} seconds.") from error
    return body
