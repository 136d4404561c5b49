"""What `serve` refuses before it loads the model."""

import socket

import pytest

from hotloop.errors import UserError
from hotloop.serving import server
from hotloop.serving.options import KEY_VARIABLE, Serving


class LoadingError(Exception):
    """All checks have passed."""


def serve(**options):
    def load():
        raise LoadingError

    server.serve(load, Serving(**{"port": 0} | options))


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.delenv(KEY_VARIABLE, raising=False)


def test_open_address_needs_a_key_or_consent(monkeypatch):
    with pytest.raises(UserError, match=f"{KEY_VARIABLE}, or give --allow-keyless"):
        serve(host="0.0.0.0")
    with pytest.raises(LoadingError):
        serve(host="0.0.0.0", allow_keyless=True)
    monkeypatch.setenv(KEY_VARIABLE, "secret")
    with pytest.raises(LoadingError):
        serve(host="0.0.0.0")


@pytest.mark.parametrize("key", ["", "secret\n", "sécret"])
def test_key_that_no_client_could_send(monkeypatch, key):
    monkeypatch.setenv(KEY_VARIABLE, key)
    with pytest.raises(UserError, match=KEY_VARIABLE) as refusal:
        serve()
    assert "cret" not in str(refusal.value)


def test_busy_port():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(UserError, match="Give another --port"):
        serve(port=taken.getsockname()[1])


def test_missing_extra(monkeypatch):
    monkeypatch.setattr(server, "find_spec", lambda name: name != "uvicorn")
    with pytest.raises(UserError, match=r"needs uvicorn.*pip install .\.\[serve\]"):
        serve()
