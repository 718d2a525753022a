"""The routes, and the checks that every request passes first."""

from __future__ import annotations

import asyncio
import functools
import json
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from mpc_approx.inference.endpoint import bodies, completions, tasks
from mpc_approx.inference.endpoint.engine import Engine, Finished, Ticket
from mpc_approx.inference.endpoint.problems import Problem
from mpc_approx.inference.endpoint.settings import Settings
from mpc_approx.runtime.cluster import is_loopback

_BODY_SECONDS = 30


def create(engine: Engine, settings: Settings) -> Starlette:
    endpoint = _Endpoint(engine, settings)
    routes = [
        Route("/health", endpoint.health),
        Route("/v1/models", endpoint.models),
        Route("/v1/models/{name:path}", endpoint.model),
        Route("/v1/completions", endpoint.completion, methods=["POST"]),
        Route("/v1/chat/completions", endpoint.chat_completion, methods=["POST"]),
        Route("/v1/embeddings", endpoint.embeddings, methods=["POST"]),
        Route("/v1/tasks/{task}", endpoint.task, methods=["POST"]),
    ]
    return Starlette(routes=routes, exception_handlers=dict.fromkeys((Problem, HTTPException), _error_response))


class _Endpoint:
    def __init__(self, engine: Engine, settings: Settings) -> None:
        self._engine, self._settings = engine, settings
        self._card = {"id": settings.name, "object": "model", "created": int(time.time()), "owned_by": "mpc-approx"}

    async def health(self, request: Request) -> Response:
        """A load balancer has no key. Without one, it learns only the status."""
        health = self._engine.health
        status = 200 if health["status"] == "ready" else 503
        return JSONResponse({"status": health["status"]} if self._objection(request) else health, status)

    async def models(self, request: Request) -> Response:
        self._admit(request)
        return JSONResponse({"object": "list", "data": [self._card]})

    async def model(self, request: Request) -> Response:
        self._admit(request)
        self._require_model(request.path_params["name"])
        return JSONResponse(self._card)

    async def completion(self, request: Request) -> Response:
        body = await self._read(request, bodies.Completion)
        return await self._answer(request, completions.Writer(body, self._settings))

    async def chat_completion(self, request: Request) -> Response:
        body = await self._read(request, bodies.ChatCompletion)
        return await self._answer(request, completions.Writer(body, self._settings))

    async def embeddings(self, request: Request) -> Response:
        body = await self._read(request, bodies.Embeddings)
        return await self._answer(request, lambda shared, _: tasks.embed(shared, body, self._settings))

    async def task(self, request: Request) -> Response:
        body, task = await self._read(request, bodies.Task), request.path_params["task"]
        return await self._answer(request, lambda shared, _: tasks.run(shared, task, body, self._settings))

    def _admit(self, request: Request) -> None:
        if problem := self._objection(request):
            raise problem

    def _objection(self, request: Request) -> Problem | None:
        if key := self._settings.api_key:
            if not secrets.compare_digest(request.headers.get("authorization", "").encode(), f"Bearer {key}".encode()):
                return Problem(401, "The API key is missing or wrong.", code="invalid_api_key")
        # A web page can point its own name at loopback, and so reach us through the user's browser.
        elif not is_loopback(_host_of(request)):
            return Problem(403, "Without an API key, this server answers only to localhost and loopback addresses.")
        return None

    def _require_model(self, name: str | None) -> None:
        if name not in (None, self._settings.name):
            message = f"This server has only the model {self._settings.name!r}."
            raise Problem(404, message, parameter="model", code="model_not_found")

    async def _read(self, request: Request, kind: type[bodies.B]) -> bodies.B:
        self._admit(request)
        # Browsers let any page post other types across origins.
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise Problem(415, "Send the body with the header Content-Type: application/json.")
        try:
            content = await asyncio.wait_for(self._content(request), _BODY_SECONDS)
        except (asyncio.TimeoutError, ClientDisconnect):
            raise Problem(408, f"The whole body did not come within {_BODY_SECONDS} s.") from None
        body = bodies.parse(kind, content)
        self._require_model(body.model)
        return body

    async def _content(self, request: Request) -> bytes:
        content = bytearray()
        async for part in request.stream():
            content += part
            if len(content) > self._settings.max_bytes:
                raise Problem(413, f"The body may have at most {self._settings.max_bytes:,} bytes.")
        return bytes(content)

    async def _answer(self, request: Request, work: Callable[..., Any]) -> Response:
        """The status waits for the first event, so that a stream that cannot start gets a plain error."""
        ticket = Ticket(work)
        self._engine.submit(ticket)
        withdraw = functools.partial(self._engine.withdraw, ticket)
        first = await _unless_disconnected(request, ticket.events.get())
        if isinstance(first, Problem):
            withdraw()
            raise first
        if isinstance(first, Finished):
            return JSONResponse(first.result)
        events = _server_sent_events(first, ticket, withdraw)
        return StreamingResponse(events, media_type="text/event-stream", headers={"Cache-Control": "no-store"})


def _host_of(request: Request) -> str:
    host = request.headers.get("host", "").lower()
    return host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]


async def _unless_disconnected(request: Request, event: Awaitable[Any]) -> Any:
    """The body has been read, so the next message from the server can only say that the caller has gone."""
    coming, leaving = asyncio.ensure_future(event), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait((coming, leaving), return_when=asyncio.FIRST_COMPLETED)
        return coming.result() if coming.done() else Problem(408, "The caller has gone.")
    finally:
        coming.cancel()
        leaving.cancel()


async def _server_sent_events(event: Any, ticket: Ticket, withdraw: Callable[[], None]) -> AsyncIterator[str]:
    try:
        while not isinstance(event, Finished | Problem):
            yield f"data: {json.dumps(event)}\n\n"
            event = await ticket.events.get()
        yield f"data: {json.dumps(event.body) if isinstance(event, Problem) else '[DONE]'}\n\n"
    finally:
        withdraw()


async def _error_response(request: Request, error: Exception) -> Response:
    problem = Problem(error.status_code, error.detail) if isinstance(error, HTTPException) else Problem.of(error)
    headers = {"Retry-After": "5"} if problem.status in (429, 503) else {}
    return Response(json.dumps(problem.body), problem.status, headers, "application/json")
