"""The API's description, made from its endpoints."""

import re
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from typing import Any

from pydantic import TypeAdapter

from ismstream.console.api import ENDPOINTS

_REFUSALS = {
    "400": "The arguments are wrong",
    "401": "No valid token",
    "403": "The token is read-only",
    "404": "No such service or job",
    "409": "It cannot be done in this state",
    "503": "A server that it needs does not answer",
}


@dataclass(frozen=True)
class Failure:
    error: str


def _json(schema: dict[str, Any]) -> dict[str, Any]:
    return {"content": {"application/json": {"schema": schema}}}


@cache
def openapi() -> dict[str, Any]:
    wanted: list[Any] = [("failure", "serialization", TypeAdapter(Failure))]
    for at, endpoint in enumerate(ENDPOINTS):
        wanted += [
            (at, "serialization", TypeAdapter(endpoint.result)),
            (at, "validation", TypeAdapter(endpoint.arguments)),
        ]
    schemas, shared = TypeAdapter.json_schemas(wanted, ref_template="#/components/schemas/{model}")
    refusals = {
        status: {"description": text, **_json(schemas["failure", "serialization"])}
        for status, text in _REFUSALS.items()
    }
    paths: dict[str, dict[str, Any]] = {}
    for at, endpoint in enumerate(ENDPOINTS):
        given = shared["$defs"][endpoint.arguments.__name__]
        parameters = [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in re.findall(r"{(\w+)}", endpoint.path)
        ]
        operation = {
            "operationId": endpoint.handler.__name__,
            "summary": endpoint.summary,
            "parameters": parameters,
            "responses": {"200": {"description": "Done", **_json(schemas[at, "serialization"])}, **refusals},
        }
        if endpoint.method == "GET":
            required = given.get("required", ())
            parameters += [
                {"name": name, "in": "query", "required": name in required, "schema": one}
                for name, one in given["properties"].items()
            ]
        elif given["properties"]:
            operation["requestBody"] = {"required": "required" in given, **_json(schemas[at, "validation"])}
        paths.setdefault(endpoint.path, {})[endpoint.method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "ismstream", "version": version("ismstream")},
        "security": [{"token": []}],
        "paths": paths,
        "components": {"schemas": shared["$defs"], "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    }
