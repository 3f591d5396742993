"""The OpenAPI 3.1 document of a table of routes."""

import re
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from rampguard.api_models import Problem
from rampguard.routing import JSON, YAML, Route
from rampguard.tokens import Role

_DEFINITION = {"type": "object", "required": ["ramp"], "description": "What a plan has under an experiment's name."}
_NAME = {"name": "name", "in": "path", "required": True, "schema": {"type": "string"}, "description": "The experiment."}


def openapi_document(routes: Sequence[Route]) -> dict[str, Any]:
    models = [model for each in routes for model in (each.body, each.answer, Problem) if model]
    references, schemas = models_json_schema(
        [(model, "validation") for model in dict.fromkeys(models)], ref_template="#/components/schemas/{model}"
    )
    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        operation = _operation(route, lambda model: references[model, "validation"])
        paths.setdefault(route.path, {})[route.method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "rampguard", "version": version("rampguard")},
        "paths": paths,
        "components": {"schemas": schemas["$defs"], "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    }


def _operation(route: Route, schema_of: Callable[[type[BaseModel]], dict[str, Any]]) -> dict[str, Any]:
    answer = schema_of(route.answer) if route.answer else {"type": "object" if route.answer_type == JSON else "string"}
    query = route.query.model_json_schema()["properties"] if route.query else {}
    is_header_optional = route.role == Role.READ or route.has_token_in_metadata
    operation: dict[str, Any] = {
        "operationId": "_".join([route.method.lower(), *re.findall(r"[a-z]+", route.path.removeprefix("/api/v1"))]),
        "summary": route.summary,
        "description": "Needs no token." if route.is_public else f"Role: {route.role.name.lower()}.",
        "security": [] if route.is_public else [{"token": []}] + [{}] * is_header_optional,
        "parameters": [_NAME] * ("{name}" in route.path)
        + [{"name": name, "in": "query", "schema": schema} for name, schema in query.items()],
        "responses": {
            "200": {"description": "Done.", "content": {route.answer_type: {"schema": answer}}},
            **{str(status): {"description": meaning} for status, meaning in route.other_answers.items()},
            "default": {"description": "Refused or failed.", "content": {JSON: {"schema": schema_of(Problem)}}},
        },
    }
    if route.answer:
        for status in route.other_answers.keys() & {503}:
            operation["responses"][str(status)]["content"] = {JSON: {"schema": answer}}
    if route.body:
        is_required = any(each.is_required() for each in route.body.model_fields.values())
        operation["requestBody"] = {"required": is_required, "content": {JSON: {"schema": schema_of(route.body)}}}
    elif route.takes_definition:
        operation["requestBody"] = {
            "required": True,
            "content": {each: {"schema": _DEFINITION} for each in (JSON, YAML)},
        }
    return operation
