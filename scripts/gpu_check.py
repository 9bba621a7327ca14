#!/usr/bin/env python3
"""Check and time the GPU path on this machine's first card. It needs no network and no installation.

A part whose packages are missing is skipped, and says which. It exits with 1 if a part fails; a missed speed
target is reported, and is no failure.
"""

import argparse
import importlib
import importlib.util
import json
import os
import sys
import time
import traceback
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
RESULT_VERSION = 1

_ENGINE = ("transformers", "pydantic", "psutil")
PARTS = {
    "kernels": (),
    "attention": (),
    "steps": _ENGINE,
    "handoff": (*_ENGINE, "fastapi", "httptools", "msgpack", "typer", "uvicorn", "uvloop", "zmq"),
}
"""Each is a module of `gpu_checks`, with the packages that it needs besides torch and Triton."""


def run_part(name: str, setting: Any) -> dict[str, Any]:
    if missing := [package for package in PARTS[name] if not importlib.util.find_spec(package)]:
        return {"skipped": f"needs {', '.join(missing)}"}
    try:
        figures: dict[str, Any] = importlib.import_module(f"scripts.gpu_checks.{name}").run(setting)
    except Exception as error:  # time on a card is scarce, so the other parts still run
        traceback.print_exc()
        return {"failed": f"{type(error).__name__}: {error}"}
    finally:
        setting.free_memory()
    return figures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=list(PARTS), default=list(PARTS))
    parser.add_argument("--smoke", action="store_true", help="tiny shapes, under Triton's interpreter")
    parser.add_argument("--output", type=Path, metavar="FILE", help="write JSON here after every part")
    arguments = parser.parse_args()

    if arguments.smoke:
        os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported
    sys.path[:0] = paths = [str(ROOT), str(ROOT / "kernels")]
    os.environ["PYTHONPATH"] = os.pathsep.join([*paths, *filter(None, [os.environ.get("PYTHONPATH")])])
    import torch

    from scripts.gpu_checks.setting import Setting

    if not arguments.smoke and not torch.cuda.is_available():
        sys.exit("Error: torch finds no GPU. --smoke runs the same code on the CPU.")
    setting = Setting(arguments.smoke)
    result = {"version": RESULT_VERSION, **setting.describe(), "parts": {}}
    print(json.dumps(setting.describe()), flush=True)
    for name in arguments.parts:
        started = time.perf_counter()
        result["parts"][name] = figures = run_part(name, setting)
        print(f"\n{name} ({time.perf_counter() - started:.0f} s)", flush=True)
        for key, value in figures.items():
            print(f"  {key}: {value:.4g}" if isinstance(value, float) else f"  {key}: {value}", flush=True)
        if arguments.output:
            arguments.output.write_text(json.dumps(result, indent=2) + "\n")
    return int(any("failed" in figures for figures in result["parts"].values()))


if __name__ == "__main__":
    sys.exit(main())
