"""OpenAPI descriptions of request bodies, which FastAPI cannot infer (see request_body.py)."""

from collections.abc import Iterable
from typing import Any

from fastapi import APIRouter, FastAPI
from fastapi.routing import APIRoute
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from captiond_api.errors import describe_errors
from captiond_api.request_body import JsonBodyReader
from captiond_core.errors import ErrorCode
from captiond_core.schemas.bulk import SourceRequest
from captiond_core.schemas.jobs import JobRequest
from captiond_core.schemas.webhooks import Event

_REF_TEMPLATE = "#/components/schemas/{model}"
_FILE_SCHEMA = {"type": "string", "format": "binary"}
_FORM_FIELD_SCHEMAS = {
    "options": {"type": "string", "description": "A JSON object."},
    "metadata": {"type": "string", "description": "A JSON object."},
    "webhook_url": {"type": "string"},
    "webhook_events": {"type": "string", "description": "Comma-separated event types."},
}


def _build_reference(model: type[BaseModel]) -> dict[str, str]:
    return {"$ref": _REF_TEMPLATE.format(model=model.__name__)}


def _describe_json_body(model: type[BaseModel]) -> dict[str, Any]:
    return {
        "required": any(field.is_required() for field in model.model_fields.values()),
        "content": {"application/json": {"schema": _build_reference(model)}},
    }


def _describe_form(file_field: str, file_schema: dict[str, Any]) -> dict[str, Any]:
    properties = {file_field: file_schema, **_FORM_FIELD_SCHEMAS}
    schema = {"type": "object", "required": [file_field], "properties": properties}
    return {"multipart/form-data": {"schema": schema}}


_JSON_JOB_CONTENT = {
    "application/json": {
        "schema": {"anyOf": [_build_reference(JobRequest), _build_reference(SourceRequest)]},
        "example": {"images": ["https://example.com/photo.jpg"]},
    }
}
_FILES_CONTENT = _describe_form("files", {"type": "array", "items": _FILE_SCHEMA})

JOB_BODY = {"requestBody": {"required": True, "content": _JSON_JOB_CONTENT | _FILES_CONTENT}}
FILES_BODY = {"requestBody": {"required": True, "content": _FILES_CONTENT}}
LISTING_BODY = {"requestBody": {"content": {"text/plain": {"schema": {"type": "string"}}}}}
CAPTION_BODY = {"requestBody": {"required": True, "content": _describe_form("image", _FILE_SCHEMA)}}
BODY_ERRORS = describe_errors(ErrorCode.MALFORMED_REQUEST, ErrorCode.REQUEST_TOO_LARGE)


def add_request_schemas(app: FastAPI, routers: Iterable[APIRouter]) -> None:
    """Extend `app.openapi()` with the JSON bodies of `routers` and with the webhook event."""
    build_default_document = app.openapi

    def build_document() -> dict[str, Any]:
        document = build_default_document()
        models: list[type[BaseModel]] = [JobRequest, SourceRequest, Event]
        for route in (route for router in routers for route in router.routes):
            if isinstance(route, APIRoute) and (model := _find_body_model(route)):
                models.append(model)
                for method in route.methods or ():
                    operation = document["paths"][route.path_format][method.lower()]
                    operation["requestBody"] = _describe_json_body(model)
        _, schemas = models_json_schema(
            [(model, "validation") for model in models], ref_template=_REF_TEMPLATE
        )
        document["components"]["schemas"] = schemas["$defs"] | document["components"]["schemas"]
        event_operation = {
            "requestBody": _describe_json_body(Event),
            "responses": {"2XX": {"description": "Accepted. Any other status fails the attempt."}},
        }
        document["webhooks"] = {"event": {"post": event_operation}}
        return document

    app.openapi = build_document  # type: ignore[method-assign]


def _find_body_model(route: APIRoute) -> type[BaseModel] | None:
    for dependency in route.dependant.dependencies:
        if isinstance(dependency.call, JsonBodyReader):
            return dependency.call.model
    return None
