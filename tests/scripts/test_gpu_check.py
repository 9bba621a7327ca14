import json
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "scripts" / "gpu_check.py"


def test_every_part_of_the_gpu_check_runs_under_the_interpreter(tmp_path):
    subprocess.run([sys.executable, SCRIPT, "--smoke", "--output", tmp_path / "result.json"], check=True)
    parts = json.loads((tmp_path / "result.json").read_text())["parts"]
    assert list(parts) == ["kernels", "attention", "steps", "handoff"]
    assert not any({"skipped", "failed"} & set(figures) for figures in parts.values())
    assert parts["handoff"]["shm, same bits"] is parts["handoff"]["zmq, same bits"] is True
