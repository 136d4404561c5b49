"""The application in this process, where a test can hold the engine back or make it fail."""

import asyncio
import json
import threading
from contextlib import asynccontextmanager

import pytest

import hotloop
from hotloop.inference.options import Sampling
from hotloop.inference.request import Piece
from hotloop.serving import app, guards
from hotloop.serving.job import Job
from hotloop.serving.options import Serving

GREEDY = {"prompt": "a", "temperature": 0}


class Call:
    """One request, as uvicorn would pass it on."""

    def __init__(self, api, body=None, path="/v1/completions", complete=True, **headers):
        headers = {"host": "localhost", "content-type": "application/json"} | headers
        scope = {"type": "http", "method": "POST" if body else "GET", "path": path, "query_string": b""}
        scope["headers"] = [(name.encode(), value.encode()) for name, value in headers.items()]
        self._received, self._sent = asyncio.Queue(), asyncio.Queue()
        self._received.put_nowait(
            {"type": "http.request", "body": json.dumps(body).encode(), "more_body": not complete}
        )
        self._task = asyncio.create_task(api.app(scope, self._received.get, self._sent.put))

    async def leave(self):
        self._received.put_nowait({"type": "http.disconnect"})
        await self._task

    async def answer(self):
        await self._task
        start, *parts = (self._sent.get_nowait() for _ in range(self._sent.qsize()))
        return start["status"], b"".join(part["body"] for part in parts).decode()


@pytest.fixture
def anyio_backend():
    return "asyncio"


pytestmark = pytest.mark.anyio


@asynccontextmanager
async def running(model, key=None, **options):
    api = app.Api(model, Serving(**options), key)
    async with api.app.router.lifespan_context(api.app), asyncio.timeout(60):
        yield api


class Gate:
    """Holds the engine at the end of its first step until it is opened."""

    def __init__(self, model, monkeypatch):
        self.requests, self._reached, self.opened, step = [], threading.Event(), threading.Event(), model.step

        def held(new):
            self.requests += new
            busy = step(new)
            self._reached.set()
            self.opened.wait(60)
            return busy

        monkeypatch.setattr(model, "step", held)

    async def reached(self):
        await asyncio.to_thread(self._reached.wait, 60)


@pytest.mark.parametrize("stream", [False, True])
async def test_client_that_leaves_frees_its_slot_and_its_place(folder, monkeypatch, stream):
    model = hotloop.load(folder, device="cpu", slots=1)
    gate = Gate(model, monkeypatch)
    async with running(model, queue=1) as api:
        leaving = Call(api, GREEDY | {"max_tokens": 60, "stream": stream})
        await gate.reached()
        status, text = await Call(api, GREEDY).answer()
        assert (status, json.loads(text)["error"]["code"]) == (429, "queue_full")
        await leaving.leave()
        launched = gate.requests[0].launched
        gate.opened.set()
        assert (await Call(api, GREEDY).answer())[0] == 200
    assert gate.requests[0].launched == launched < 60


@pytest.mark.parametrize(("method", "health"), [("step", 503), ("scores", 200)])
async def test_failure_is_answered_and_the_server_goes_on(model, monkeypatch, caplog, method, health):
    def fail(*_):
        raise RuntimeError("private detail")

    body = GREEDY | {"echo": True, "logprobs": 1}
    async with running(model) as api:
        with monkeypatch.context() as patch:
            patch.setattr(model, method, fail)
            status, text = await Call(api, body).answer()
            assert (status, json.loads(text)["error"]["type"]) == (500, "server_error")
            assert await Call(api, body | {"stream": True}).answer() == (200, f"data: {text}\n\n")
            assert (await Call(api, path="/health").answer())[0] == health
        assert (await Call(api, body).answer())[0] == (await Call(api, path="/health").answer())[0] == 200
    assert "private detail" in caplog.text
    assert "private detail" not in text


async def test_waiting_prompts_are_scored_together_and_as_they_are_alone(model, monkeypatch):
    scoring = {"echo": True, "max_tokens": 0}
    bodies = [
        scoring | {"prompt": ["one", "a", "three"], "logprobs": 1},
        scoring | {"prompt": "four", "logprobs": 0, "n": 2},
        scoring | {"prompt": [f"{number:60}" for number in range(20)], "logprobs": 3},
    ]
    gate, passes, scores = Gate(model, monkeypatch), [], model.scores
    monkeypatch.setattr(model, "scores", lambda passages, top: passes.append(len(passages)) or scores(passages, top))
    async with running(model) as api:
        first = Call(api, GREEDY)
        await gate.reached()
        calls = [Call(api, body) for body in bodies]
        while json.loads((await Call(api, path="/health").answer())[1])["texts"] < 26:
            await asyncio.sleep(0)
        gate.opened.set()
        _, *together = [json.loads((await call.answer())[1]) for call in (first, *calls)]
        assert passes == [2 + 1 + 16, 4]  # a pass takes 1,024 tokens
        for body, answer in zip(bodies, together, strict=True):
            alone = json.loads((await Call(api, body).answer())[1])
            for mine, own in zip(answer["choices"], alone["choices"], strict=True):
                assert (mine["text"], mine["finish_reason"]) == (own["text"], "length")
                tops = [pytest.approx(top, abs=1e-5) for top in own["logprobs"]["top_logprobs"][1:]]
                assert mine["logprobs"]["top_logprobs"] == [None, *tops]


async def test_key_guards_all_but_health(model):
    async with running(model, key="secret") as api:
        for given in "", "Bearer", "Bearer secre", "Bearer sécret", "Basic secret":
            assert (await Call(api, GREEDY, authorization=given).answer())[0] == 401
        assert (await Call(api, path="/v1/models").answer())[0] == 401
        assert (await Call(api, path="/health").answer())[0] == 200
        assert (await Call(api, GREEDY, authorization="Bearer secret", host="example.com").answer())[0] == 200


async def test_allow_keyless_takes_any_host_name(model):
    async with running(model, allow_keyless=True) as api:
        assert (await Call(api, GREEDY, host="example.com").answer())[0] == 200


async def test_body_that_never_ends(model, monkeypatch):
    monkeypatch.setattr(guards, "SECONDS_FOR_BODY", 0)
    async with running(model) as api:
        assert (await Call(api, GREEDY, complete=False).answer())[0] == 408


async def test_limit_on_logprobs(model, monkeypatch):
    monkeypatch.setattr(app, "MOST_LOGPROBS", 2 * 5 * 3)
    body = GREEDY | {"n": 2, "max_tokens": 5, "logprobs": 2}
    async with running(model) as api:
        assert (await Call(api, body).answer())[0] == 200
        assert (await Call(api, body | {"echo": True}).answer())[0] == 400


async def test_model_without_a_template_has_no_chat(own_folder):
    (own_folder / "chat_template.jinja").unlink()
    async with running(hotloop.load(own_folder, device="cpu")) as api:
        status, text = await Call(api, {"messages": []}, "/v1/chat/completions").answer()
        assert status == 400
        assert "no chat template" in text
        status, text = await Call(api, GREEDY | {"model": "any name"}).answer()
        assert (status, json.loads(text)["model"]) == (200, str(own_folder))


async def test_pieces_that_pile_up_are_joined():
    job = Job([[1]], 2, Sampling(), None, echo=False)
    job.made += [(0, Piece("a", [1])), (1, Piece("x", [], [], "stop")), (0, Piece("b", [2], [], "length"))]
    job.news.set()
    expected = {0: Piece("ab", [1, 2], [], "length"), 1: Piece("x", [], [], "stop")}
    assert [pieces async for pieces in job.pieces()] == [expected]
