"""Serve a table of routes: check the caller, check the request, and put every failure into JSON."""

import logging
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from urllib.parse import unquote, urlsplit

import msgspec
from aiohttp import web
from pydantic import BaseModel, ValidationError

from monitor.commands import Refused
from monitor.section import suggest
from rampguard.api_models import Problem
from rampguard.client import USER_HEADER
from rampguard.controls import UnknownExperiment
from rampguard.inputs import UsageError
from rampguard.tokens import HOW_TO_SET_ONE, Access, Role, Token, is_loopback
from streams.runtime import OUTAGES

log = logging.getLogger(__name__)

JSON, YAML = "application/json", "application/yaml"
MAX_BODY_BYTES = 64 << 10
_LONGEST_ERROR, _LONGEST_USER = 4000, 64


class Rejected(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Call:
    request: web.Request
    name: str  # the experiment in the path
    author: str
    body: Any  # of the route's models
    query: Any


@dataclass(frozen=True)
class Route:
    method: str
    path: str
    summary: str
    handle: Callable[[Call], Awaitable[web.Response]]
    role: Role = Role.READ
    body: type[BaseModel] | None = None
    query: type[BaseModel] | None = None
    answer: type[BaseModel] | None = None  # None for a document that docs/ describes
    answer_type: str = JSON
    other_answers: Mapping[int, str] = field(default_factory=dict)
    takes_definition: bool = False  # the handler reads the body, which is JSON or YAML
    has_token_in_metadata: bool = False
    is_public: bool = False  # anyone may ask, so the answer must tell nothing of the deployment


def respond(content: object, status: int = 200) -> web.Response:
    body = msgspec.json.encode(content.model_dump() if isinstance(content, BaseModel) else content)
    return web.Response(body=body, status=status, content_type=JSON)


def decode_json(body: bytes) -> Any:
    try:
        return msgspec.json.decode(body)
    except (ValueError, RecursionError):
        raise Rejected(400, "the body is not valid JSON in UTF-8") from None


def application(routes: Iterable[Route], access: Access) -> web.Application:
    app = web.Application(middlewares=[_failures_as_json], client_max_size=MAX_BODY_BYTES)
    for route in routes:
        # The default pattern would not take a name with braces.
        path, handler = route.path.replace("{name}", "{name:[^/]+}"), partial(_serve, route, access)
        app.add_routes([web.route(route.method, path, handler)])
    return app


async def _serve(route: Route, access: Access, request: web.Request) -> web.Response:
    token = None if route.is_public else _admit(route.role, access, request, await _secret(route, request))
    if route.role > Role.READ:
        _check_type(request, [JSON, YAML] if route.takes_definition else [JSON])
    body = route.body and _validated(route.body, decode_json((await request.read()).strip() or b"{}"))
    if request.query and not route.query and route.role > Role.READ:
        raise Rejected(400, "this takes its arguments in a JSON body, not in the URL")
    query = route.query and _validated(route.query, dict(request.query))
    return await route.handle(Call(request, request.match_info.get("name", ""), _author(token, request), body, query))


async def _secret(route: Route, request: web.Request) -> str | None:
    scheme, _, secret = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return secret.strip()
    if route.has_token_in_metadata:
        match decode_json(await request.read() or b"{}"):
            case {"metadata": {"token": str(secret)}}:
                return secret.strip()
    return None


def _admit(role: Role, access: Access, request: web.Request, secret: str | None) -> Token | None:
    # A command sends its token with reads too, whether or not this worker has any.
    if role == Role.READ and access.is_loopback and (secret is None or not access.tokens):
        if not _is_addressed_to_loopback(request):
            raise Rejected(403, "without a token, the Host header must be localhost or a loopback address")
        return None
    if not access.tokens:
        raise Rejected(403, f"changes are refused, since no token is configured; {HOW_TO_SET_ONE}")
    if secret is None:
        raise Rejected(401, "this needs a token: set RAMPGUARD_TOKEN, or send `Authorization: Bearer TOKEN`")
    if not (token := access.find(secret)):
        raise Rejected(401, "the token is not one of this worker's")
    if token.role < role:
        raise Rejected(403, f"this needs the role {role.name.lower()}, and the token has {token.role.name.lower()}")
    return token


def _is_addressed_to_loopback(request: web.Request) -> bool:
    """A web page can make its own domain resolve to loopback, but cannot change the Host that it sends."""
    try:
        return is_loopback(urlsplit(f"//{request.headers.get('Host', '')}").hostname or "")
    except ValueError:
        return False


def _author(token: Token | None, request: web.Request) -> str:
    claimed = unquote(request.headers.get(USER_HEADER, ""))
    user = "".join(each for each in claimed if each.isalnum() or each in "._@-")[:_LONGEST_USER]
    name = token.name if token else ""
    return f"{name} (user {user})" if user and user != name else name


def _check_type(request: web.Request, allowed: list[str]) -> None:
    if request.content_type not in allowed and (request.body_exists or "Content-Type" in request.headers):
        raise Rejected(415, f"send the header Content-Type: {' or '.join(allowed)}")


def _validated(model: type[BaseModel], given: object) -> BaseModel:
    if not isinstance(given, dict):
        raise Rejected(400, "the body must be a JSON object")
    try:
        return model.model_validate(given)
    except ValidationError as error:
        problems = []
        for each in error.errors()[:10]:
            place, message = each["loc"], each["msg"].removeprefix("Value error, ")
            if each["type"] == "extra_forbidden":
                message = f"unknown key; {suggest(str(place[-1])[:100], _keys_at(model, place[:-1]))}"
            problems.append(f"{'.'.join(map(str, place))[:100]}: {message}" if place else message)
        raise Rejected(400, "\n".join(problems)) from None


def _keys_at(model: Any, place: Iterable[str | int]) -> list[str]:
    for key in place:
        model = model.model_fields[key].annotation
    return [each.alias or name for name, each in model.model_fields.items()]


@web.middleware
async def _failures_as_json(
    request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
) -> web.StreamResponse:
    headers = {}
    try:
        return await handler(request)
    except Rejected as error:
        status, message = error.status, str(error)
        headers = {"WWW-Authenticate": "Bearer"} if status == 401 else {}
    except UsageError as error:
        status, message = 400, str(error)
    except web.RequestPayloadError:
        status, message = 400, "the body cannot be read"
    except UnknownExperiment as error:
        status, message = 404, str(error)
    except Refused as error:
        status, message = 409, str(error)
    except web.HTTPRequestEntityTooLarge:
        status, message = 413, f"a body is at most {MAX_BODY_BYTES >> 10} KiB"
    except web.HTTPException as error:
        status, message = error.status, f"{error.reason.lower()}; /api/v1/openapi.json lists the routes"
        headers = {"Allow": error.headers["Allow"]} if "Allow" in error.headers else {}
    except OUTAGES:
        change = ", and the change may or may not have been stored" if request.method != "GET" else ""
        status, message = 503, f"Redis is not answering, so the status is unknown{change}"
    except Exception:
        log.exception("a request failed")
        status, message = 500, "rampguard failed; its log says why"
    response = respond(Problem(error=message[:_LONGEST_ERROR].encode(errors="replace").decode()), status)
    response.headers.update(headers)
    return response
