"""The routes: from an HTTP request to a job, and from its reply to the response."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from hotloop.data.chat_template import compiled, render, turn_ends
from hotloop.errors import UserError
from hotloop.inference.model import Model
from hotloop.inference.request import Question
from hotloop.serving.errors import ApiError, bad_field, failure
from hotloop.serving.guards import check_caller, read_body
from hotloop.serving.job import Job
from hotloop.serving.logprobs import Spelling
from hotloop.serving.options import MOST_CHOICES, MOST_LOGPROBS, Serving
from hotloop.serving.replies import ChatReply, CompletionReply, Reply
from hotloop.serving.schema import Body, ChatBody, CompletionBody
from hotloop.serving.worker import Worker

log = logging.getLogger("hotloop")


_SMALL_BODY = 4096  # bytes, which take less time to parse and tokenise than to pass to a thread


class Api:
    def __init__(self, model: Model, options: Serving, key: str | None) -> None:
        self._model, self._options, self._key = model, options, key
        self.name, self._created = options.name or model.source.name, int(time.time())
        self._can_chat, self._spelling = can_chat(model), Spelling(model.tokenizer)
        self._worker = Worker(model, options.queue)
        routes = [
            Route("/v1/completions", partial(self._generate, self._plan_completion), methods=["POST"]),
            Route("/v1/chat/completions", partial(self._generate, self._plan_chat), methods=["POST"]),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._models),
            Route("/health", self._health),
        ]
        handlers = dict.fromkeys((ApiError, HTTPException, ClientDisconnect, Exception), _answer_error)
        self.app = Starlette(routes=routes, exception_handlers=handlers, lifespan=self._lifespan)

    @asynccontextmanager
    async def _lifespan(self, _: Starlette) -> AsyncIterator[None]:
        with self._worker.started():
            yield

    async def _health(self, _: Request) -> Response:
        if not self._worker.healthy:
            raise ApiError(503, "The model's latest step failed. The server's log has the cause.")
        return JSONResponse({"status": "ok", "texts": self._worker.texts})

    async def _models(self, request: Request) -> Response:
        check_caller(request, self._options, self._key)
        if (name := request.path_params.get("name")) and name != self.name:
            raise ApiError(404, f"This server has only the model '{self.name}'.", "model", "model_not_found")
        card = {"id": self.name, "object": "model", "created": self._created, "owned_by": "hotloop"}
        return JSONResponse(card if name else {"object": "list", "data": [card]})

    async def _generate(self, plan: Callable[[bytearray], tuple[Body, Reply]], request: Request) -> ASGIApp:
        check_caller(request, self._options, self._key)
        raw = await read_body(request, self._options.max_body_bytes)
        body, reply = plan(raw) if len(raw) <= _SMALL_BODY else await run_in_threadpool(plan, raw)
        return partial(self._respond, body, reply)

    async def _respond(self, body: Body, reply: Reply, scope: Scope, receive: Receive, send: Send) -> None:
        response: Response
        with self._worker.working_on(reply.job):
            if body.stream:
                events = reply.events(bool(body.stream_options and body.stream_options.include_usage))
                response = StreamingResponse(events, 200, {"Cache-Control": "no-cache"}, "text/event-stream")
            else:
                response = Response(await _unless_client_leaves(reply.whole(), receive), media_type="application/json")
            await response(scope, receive, send)

    def _plan_completion(self, raw: bytearray) -> tuple[Body, Reply]:
        body = CompletionBody.parse(raw)
        self._check_body(body, len(body.prompt))
        try:
            prompts = self._model.ids_of_each(body.prompt)
        except UserError as error:
            raise bad_field("prompt", error) from error
        job = Job(prompts, body.n, body.sampling(body.max_tokens), body.logprobs, body.echo)
        return body, self._reply(CompletionReply, job)

    def _plan_chat(self, raw: bytearray) -> tuple[Body, Reply]:
        if not self._can_chat:
            raise ApiError(400, f"{self.name} has no chat template. Use /v1/completions.", "model")
        body = ChatBody.parse(raw)
        self._check_body(body, 1)
        try:
            prompt = self._model.ids(render(self._model.tokenizer, [message.plain() for message in body.messages]))
        except UserError as error:
            raise bad_field("messages", error) from error
        most = self._model.config.context if body.max_completion_tokens is None else body.max_completion_tokens
        sampling = body.sampling(most, *turn_ends(self._model.tokenizer))
        job = Job([Question(prompt)], body.n, sampling, body.top_logprobs if body.logprobs else None, echo=False)
        return body, self._reply(ChatReply, job)

    def _check_body(self, body: Body, prompts: int) -> None:
        if prompts * body.n > (most := min(MOST_CHOICES, self._options.queue)):
            problem = f"The number of prompts times n may be at most {most}. Split the request."
            raise bad_field("n" if body.n > 1 else "prompt", problem)

    def _reply(self, kind: type[Reply], job: Job) -> Reply:
        if job.logprobs_at_most(self._model.config.context) > MOST_LOGPROBS:
            raise bad_field("logprobs", f"The answer could hold more than {MOST_LOGPROBS:,}. Split the request.")
        return kind(job, self.name, self._spelling)


def can_chat(model: Model) -> bool:
    try:
        return bool(model.tokenizer.chat_template and compiled(model.tokenizer.chat_template))
    except UserError as error:
        log.warning(f"Serving without chat. {error}")
        return False


async def _unless_client_leaves[T](work: Awaitable[T], receive: Receive) -> T:
    """Once the body is read, the only message that can still come is the disconnect."""
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(receive())
    tasks: list[asyncio.Future[Any]] = [working, leaving]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        for task in tasks:
            task.cancel()


async def _answer_error(request: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        return Response(status_code=400)  # nobody reads it
    if isinstance(error, HTTPException):
        routes = "POST /v1/completions, POST /v1/chat/completions, GET /v1/models and GET /health"
        refusal = ApiError(
            error.status_code, f"{error.detail}: {request.method} {request.url.path}. There are {routes}."
        )
        return JSONResponse(refusal.body, refusal.status, error.headers)
    known = error if isinstance(error, ApiError) else failure()
    return JSONResponse(known.body, known.status, known.headers)
