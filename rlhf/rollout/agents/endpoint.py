"""The HTTP server that agents talk to. A request's API key says which rollout it belongs to."""

import asyncio
import json
import os
import resource
import secrets
import socket
import urllib.request
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from aiohttp import web
from pydantic import ValidationError

from rlhf.rollout.agents.chat_api import ChatCompletion
from rlhf.rollout.agents.requests import MODEL, ApiError, rollout_ended
from rlhf.rollout.agents.responses_api import CreateResponse
from rlhf.rollout.agents.session import Session

_HOST = "127.0.0.1"
_MAX_REQUEST_BYTES = 64 << 20
_KEEP_ALIVE_SECONDS = 3.0  # httpx gives up after five silent seconds, unless it is told otherwise
_SESSION = web.RequestKey("session", Session)


class Endpoint:
    def __init__(self) -> None:
        self._sessions: dict[str, Session] = {}

    async def start(self) -> None:
        _allow_open_files()
        _bypass_proxies()
        app = web.Application(middlewares=[self._guard], client_max_size=_MAX_REQUEST_BYTES)
        app.on_response_prepare.append(_close_afterwards)
        app.router.add_post("/v1/chat/completions", partial(_complete, ChatCompletion))
        app.router.add_post("/v1/responses", partial(_complete, CreateResponse))
        app.router.add_get("/v1/models", _models)
        app.router.add_get("/v1/models/{name:.+}", _models)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
        await self._runner.setup()
        listener = socket.create_server((_HOST, 0))
        await web.SockSite(self._runner, listener, backlog=4096).start()
        self.url = f"http://{_HOST}:{listener.getsockname()[1]}/v1"

    async def stop(self) -> None:
        await self._runner.cleanup()

    @contextmanager
    def key_for(self, session: Session) -> Iterator[str]:
        self._sessions[key := f"sk-{secrets.token_hex(24)}"] = session
        try:
            yield key
        finally:
            del self._sessions[key]

    @web.middleware
    async def _guard(
        self, request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        """Checks the key, and gives every error OpenAI's form."""
        session = self._sessions.get(request.headers.get("Authorization", "").rpartition(" ")[2])
        try:
            if not session:
                raise ApiError("Incorrect API key: it belongs to no running rollout.", None, "invalid_api_key", 401)
            request[_SESSION] = session
            return await handler(request)
        except web.HTTPException as problem:
            served = "chat/completions, responses and models"
            text = f"{problem.reason}: {request.method} {request.path}. This endpoint serves {served}, under /v1."
            error = ApiError(text, status=problem.status)
        except ApiError as refusal:
            error = refusal
        if session:
            session.refusal = error
        return web.json_response(error.body, status=error.status)


async def _close_afterwards(request: web.Request, response: web.StreamResponse) -> None:
    """Frameworks keep one pool of connections for all threads, and fail if another event loop reuses one."""
    response.force_close()
    response.headers["Connection"] = "close"


async def _models(request: web.Request) -> web.Response:
    model = {"id": request.match_info.get("name", MODEL), "object": "model", "created": 0, "owned_by": "rlhf"}
    model["max_model_len"] = request[_SESSION].prompter.max_tokens
    return web.json_response(model if request.match_info else {"object": "list", "data": [model]})


async def _complete(api: type[ChatCompletion | CreateResponse], request: web.Request) -> web.StreamResponse:
    session = request[_SESSION]
    try:
        body = api.model_validate_json(await request.read())
    except ValidationError as invalid:
        first = invalid.errors()[0]
        param = str(first["loc"][0]) if first["loc"] else None
        raise ApiError(f"{f'`{param}`' if param else 'The body'} is not valid: {first['msg']}.", param) from None
    replies = asyncio.gather(*session.ask(body.read(session.stored)))
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream" if body.stream else "application/json"})
    with suppress(ConnectionError):  # the agent has hung up
        # A reply may queue for longer than a client waits, so blank lines keep the connection alive.
        while not (await asyncio.wait([replies], timeout=_KEEP_ALIVE_SECONDS))[0]:
            await response.prepare(request)
            await response.write(b"\n")
        if finished := [reply for reply in replies.result() if reply]:
            result = body.result(finished, session.stored)
            await response.prepare(request)
            await response.write("".join(body.events(result) if body.stream else [json.dumps(result)]).encode())
        elif not response.prepared:
            raise rollout_ended()
    return response


def _allow_open_files() -> None:
    """An open request takes two descriptors, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS has a lower ceiling than it reports
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 1 << 16)), hard))


def _bypass_proxies() -> None:
    """Clients would send even requests for the loopback, with their prompts, to a proxy from the environment."""
    proxies = urllib.request.getproxies()
    if proxies.keys() & {"http", "all"} and not urllib.request.proxy_bypass(_HOST):
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join(filter(None, [proxies.get("no"), _HOST]))
