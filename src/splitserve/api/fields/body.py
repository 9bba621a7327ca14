"""Reading the fields of a request's body."""

from typing import Any

from splitserve.api.errors import ApiError
from splitserve.api.http.json_body import parse_json
from splitserve.text.errors import RequestError
from splitserve.text.served_model import ServedModel


def json_object(body: bytes, model: ServedModel) -> dict[str, Any]:
    """The body's fields, unless it asks for another model."""
    fields = parse_json(body)
    if not isinstance(fields, dict):
        raise RequestError("The request's body must be a JSON object.")
    name = fields.get("model")
    if name and isinstance(name, str):
        check_model_name(name, model)
    return fields


def check_model_name(name: str, model: ServedModel) -> None:
    if name not in model.names:
        served = ", ".join(f"`{each}`" for each in model.names)
        message = f"The model `{name:.200}` does not exist. This server has {served}."
        raise ApiError(message, status=404, param="model", code="model_not_found")
