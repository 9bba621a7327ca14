"""Options, as the flags of a command and as the keywords of its function."""

import json
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from splitserve.errors import SetupError

Model = TypeVar("Model", bound=BaseModel)


class Options(BaseModel):
    """Each field is a flag and a keyword; its description is the flag's help."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


def from_keywords(kind: type[Model], keywords: Mapping[str, Any]) -> Model:
    given = {name: str(value) if isinstance(value, PurePath) else value for name, value in keywords.items()}
    try:
        return kind(**given)
    except ValidationError as error:
        problem = error.errors()[0]
        raise SetupError(": ".join([*map(str, problem["loc"][:1]), problem["msg"]]) + ".") from None


def flag_of(field: str) -> str:
    return "--" + field.replace("_", "-")


def to_flags(options: BaseModel, *, exclude: set[str] | None = None) -> list[str]:
    flags = []
    for name, value in options.model_dump(exclude_unset=True, exclude_none=True, exclude=exclude).items():
        if isinstance(value, bool):
            flags.append(flag_of(name if value else f"no_{name}"))
        elif isinstance(value, tuple) and value:
            flags += [f"{flag_of(name)}={item}" for item in value]
        elif isinstance(value, tuple | dict):
            flags.append(f"{flag_of(name)}={json.dumps(value)}")
        else:
            flags.append(f"{flag_of(name)}={value}")
    return flags
