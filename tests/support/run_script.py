"""Runs the programs in scripts/ as their users do."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
SCRIPTS = ROOT / "scripts"


def python(*arguments, cwd=ROOT, **env):
    command, env = [sys.executable, *map(str, arguments)], os.environ | {k: str(v) for k, v in env.items()}
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
