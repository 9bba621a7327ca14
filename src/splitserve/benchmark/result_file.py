"""Where the results of bench, compare, profile, simulate and plan are saved."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from splitserve.benchmark.options import BenchOptions
from splitserve.errors import SetupError


def check_destinations(options: BenchOptions) -> None:
    """Before the run, so that a mistyped path does not cost its figures."""
    if options.output:
        check_writable(Path(options.output))
    if _saves(options):
        check_writable(Path(options.result_dir or "", options.result_filename or "result.json"))


def check_outputs(*paths: str | None, inputs: Iterable[str | None] = ()) -> None:
    taken = {Path(path).resolve() for path in inputs if path}
    for path in map(Path, filter(None, paths)):
        if path.resolve() in taken:
            raise SetupError(f"Cannot write {path}: it is also an input, or the other output.")
        taken.add(path.resolve())
        check_writable(path)


def check_writable(path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir():
            raise SetupError(f"Cannot write {path}: it is a folder.")
        if not os.access(path if path.exists() else path.parent, os.W_OK):
            raise SetupError(f"Cannot write {path}: permission denied.")
    except OSError as error:
        raise SetupError(f"Cannot write {path}: {error.strerror}.") from None


def save(result: dict[str, Any], options: BenchOptions) -> list[Path]:
    targets = {Path(options.output): False} if options.output else {}
    if _saves(options):
        name = options.result_filename or _default_name(result)
        targets[Path(options.result_dir or "", name)] = options.append_result
    for path, append in targets.items():
        write_json(result, path, append=append)
    return list(targets)


def write_json(result: dict[str, Any], path: str | Path | None, *, append: bool = False) -> None:
    if path:
        text = json.dumps(result, allow_nan=False, indent=None if append else 2)
        write_text(text + "\n", path, append=append)


def write_text(text: str, path: str | Path, *, append: bool = False) -> None:
    try:
        with open(path, "a" if append else "w", encoding="utf-8", errors="replace") as file:
            file.write(text)
    except OSError as error:
        raise SetupError(f"Cannot write {path}: {error.strerror}.") from None


def _saves(options: BenchOptions) -> bool:
    return bool(options.save_result or options.append_result or options.result_filename or options.result_dir)


def _default_name(result: dict[str, Any]) -> str:
    limit = f"-concurrency{result['max_concurrency']}" if result["max_concurrency"] else ""
    label, model = result["label"] or result["backend"], result["model_id"].rstrip("/").rpartition("/")[2]
    return f"{label}-{result['request_rate']}qps{limit}-{model}-{result['date']}.json".replace("/", "-")
