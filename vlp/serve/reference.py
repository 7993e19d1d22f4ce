"""What the /docs page says of each route, read from the OpenAPI schema."""

from typing import Any, NamedTuple

from vlp.serve.openapi import Schema, is_file, resolved


class RequestField(NamedTuple):
    """A field of a request, and so a control of its form."""

    name: str
    type: str
    """`file`, or the JSON type. For a list, that of its items."""
    is_list: bool
    required: bool
    schema: Schema


class Operation(NamedTuple):
    """A method of a route."""

    method: str
    path: str
    description: str
    takes_json: bool
    fields: list[RequestField]
    response: Any
    """The shape of its JSON, with the name of a type in the place of each value."""


def operations(schema: Schema) -> list[Operation]:
    return [
        _operation(schema, method, path, operation)
        for path, methods in schema["paths"].items()
        for method, operation in methods.items()
    ]


def _operation(schema: Schema, method: str, path: str, operation: Schema) -> Operation:
    content = operation.get("requestBody", {}).get("content", {})
    fields = [field for body in content.values() for field in _fields(resolved(schema, body["schema"]))]
    response = _shape(schema, operation["responses"]["200"]["content"]["application/json"]["schema"])
    return Operation(method.upper(), path, operation["description"], "application/json" in content, fields, response)


def _fields(body: Schema) -> list[RequestField]:
    return [
        RequestField(
            name=name,
            type="file" if is_file(field) else field.get("items", field)["type"],
            is_list=field["type"] == "array",
            required=name in body.get("required", ()),
            schema=field,
        )
        for name, field in body["properties"].items()
    ]


def _shape(schema: Schema, node: Schema) -> Any:
    node = resolved(schema, node)
    if "anyOf" in node:
        shape = _shape(schema, node["anyOf"][0])
        return f"{shape}, optional" if isinstance(shape, str) else shape
    if "properties" in node:
        return {name: _shape(schema, field) for name, field in node["properties"].items()}
    if node["type"] == "array":
        return [_shape(schema, item) for item in node.get("prefixItems") or [node["items"]]]
    return node["type"]
