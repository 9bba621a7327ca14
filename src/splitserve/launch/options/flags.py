"""Options, spelt as the flags that would give them."""

import json

from pydantic import BaseModel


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
