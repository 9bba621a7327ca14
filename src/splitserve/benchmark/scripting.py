"""What the tuning commands' Python functions share: checked keywords, and files written at the end."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from splitserve.benchmark.result_file import check_writable
from splitserve.errors import SetupError

Options = TypeVar("Options", bound=BaseModel)


def checked(kind: type[Options], keywords: dict[str, Any]) -> Options:
    try:
        return kind(
            **{name: str(value) if isinstance(value, Path) else value for name, value in keywords.items()}
        )
    except ValidationError as error:
        problem = error.errors()[0]
        raise SetupError(": ".join([*map(str, problem["loc"][:1]), problem["msg"]]) + ".") from None


def check_outputs(*paths: str | None, inputs: Iterable[str | None] = ()) -> None:
    taken = {Path(path).resolve() for path in inputs if path}
    for path in map(Path, filter(None, paths)):
        if path.resolve() in taken:
            raise SetupError(f"Cannot write {path}: it is also an input, or the other output.")
        taken.add(path.resolve())
        check_writable(path)


def save(result: dict[str, Any], output: str | None, report: str | None = None) -> None:
    if output:
        _write(output, json.dumps(result, allow_nan=False, indent=2) + "\n")
    if report:
        from splitserve.simulation.report.page import render_report  # matplotlib takes a second to import

        _write(report, render_report(result))


def _write(path: str, text: str) -> None:
    try:
        Path(path).write_text(text, encoding="utf-8", errors="replace")
    except OSError as error:
        raise SetupError(f"Cannot write {path}: {error.strerror}.") from None
