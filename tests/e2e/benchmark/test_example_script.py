"""scripts/trace_to_deployment.py, with its measuring and planning already done."""

import pytest

from support.engine.tiny_models import write_tiny_llama
from support.run_script import SCRIPTS, python

PLANNED = """
import runpy, sys, splitserve
best = {"command": sys.argv.pop(), "devices": 1, "attainment": 0.97}
splitserve.profile = lambda **_: {}
splitserve.plan = lambda **_: {"verdict": "", "recommendation": best}
runpy.run_path(sys.argv.pop(), run_name="__main__")
"""


@pytest.mark.slow
def test_it_sets_the_plan_beside_the_benchmark(tmp_path, tokenizer):
    (tmp_path / "log.csv").write_text("time_s,input_tokens,output_tokens\n0,90,15\n")
    model = write_tiny_llama(tmp_path / "model", vocab_size=tokenizer.get_vocab_size())
    tokenizer.save(str(model / "tokenizer.json"))
    command = f"splitserve serve {model} --device cpu --mixed-nodes 1 --num-gpu-blocks-override 64"
    script = SCRIPTS / "trace_to_deployment.py"
    result = python("-c", PLANNED, "log.csv", "--port=0", script, command, cwd=tmp_path)
    assert result.returncode in (0, 4), result.stderr
    assert "Within the SLO: 97% planned, " in result.stdout
