"""A request's body: the limits that hold on every route, and reading its fields."""

from typing import Any, TypeVar

import numpy as np
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json

from coordinator.api.errors import RequestError, invalid_field
from coordinator.api.served_model import ServedModel

MAX_NESTING = 128
"""Arrays and objects inside one another. Validators, templates and grammar compilers all recurse."""

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_DEPTH_STEPS = bytes.maketrans(b'[{]}"', b"\x01\x01\xff\xff\x00")

Fields = TypeVar("Fields", bound=BaseModel)


def check_nesting(body: bytes) -> None:
    """Counts the brackets outside strings, which is much quicker than building what they describe."""
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    structure = unescaped.translate(_DEPTH_STEPS, _NOT_STRUCTURE)
    if structure.count(1) <= MAX_NESTING:
        return
    steps = np.frombuffer(structure, np.int8)
    in_string = np.logical_xor.accumulate(steps == 0)
    if np.cumsum(steps * ~in_string, dtype=np.int32).max() > MAX_NESTING:
        raise RequestError(
            f"The request's body is nested deeper than the limit of {MAX_NESTING} levels.",
            code="nesting_too_deep",
        )


def json_object(body: bytes, model: ServedModel) -> dict[str, Any]:
    """The body's fields, unless it asks for another model."""
    try:
        fields = from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise RequestError(f"The request's body is not valid JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise RequestError("The request's body must be a JSON object.")
    name = fields.get("model")
    if name and isinstance(name, str):
        model.check_name(name)
    return fields


def validated(kind: type[Fields], fields: dict[str, Any]) -> Fields:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise invalid_field(error) from None
