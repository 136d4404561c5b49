"""Who can reach the server: its API key, and the address on which it listens."""

import ipaddress
import os
import re
import socket

from hotloop.errors import UserError
from hotloop.serving.options import KEY_VARIABLE, Serving


def read_key() -> str | None:
    key = os.environ.get(KEY_VARIABLE)
    if key is not None and not re.fullmatch(r"[!-~]+", key):
        raise UserError(f"{KEY_VARIABLE} is empty, or has spaces or characters beyond ASCII. Mend it or unset it.")
    return key


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def listen(options: Serving, key: str | None) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM)[0]
        if not (is_loopback(str(address[0])) or key or options.allow_keyless):
            raise UserError(
                f"Other machines can reach --host {options.host}. "
                f"Set an API key in {KEY_VARIABLE}, or give --allow-keyless to answer them all."
            )
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise UserError(
            f"Cannot listen on '{options.host}', port {options.port}: {error}. Give another --port or --host."
        ) from error
    # Connections inherit this. asyncio does not set it on such a socket, and small events would wait for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if listener.family == socket.AF_INET6 else f"http://{host}:{port}"
