import json
import re

import psutil
import pytest

from support.cluster.chaos_checker import Report, read_answer
from support.run_script import SCRIPTS, python


@pytest.mark.slow
def test_a_small_run_passes_and_leaves_nothing_behind(tmp_path):
    flags = ["--requests=36", "--faults=3", "--prefill-nodes=1", "--decode-nodes=1", "--node-timeout-s=2"]
    result = python(SCRIPTS / "chaos.py", *flags, cwd=tmp_path, TMPDIR=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(r"requests +36 .*\nlost +0\nchanged +0\nblocks leaked +0 ", result.stdout)
    assert "3 (drain 1, kill 1, long freeze 1)" in result.stdout
    assert re.search(r"failovers +[1-9]", result.stdout)
    assert not list(tmp_path.glob("splitserve-chaos-*"))
    assert not [process for process in psutil.process_iter(["cwd"]) if process.info["cwd"] == str(tmp_path)]


def event(token=5, logprob=-1.5, finish_reason=None):
    logprobs = {"token_logprobs": [logprob], "top_logprobs": [{"a": logprob}]}
    choice = {"token_ids": [token], "logprobs": logprobs, "text": "a", "finish_reason": finish_reason}
    return f"data: {json.dumps({'choices': [choice]})}\n\n"


LAST = event(finish_reason="length")


@pytest.mark.parametrize(
    ("stream", "free", "counts"),
    [
        (event() + LAST, 6, (0, 0, 0)),
        (event(), 6, (1, 0, 0)),
        (event() + 'data: {"error": {"message": "no node"}}\n\n', 6, (1, 0, 0)),
        (event(token=6) + LAST, 6, (0, 1, 0)),
        (event(logprob=-1.5000001) + LAST, 6, (0, 1, 0)),
        (event() + event() + LAST, 6, (0, 1, 0)),
        (event() + LAST, 4, (0, 0, 2)),
    ],
    ids=["sound", "silent end", "error event", "token", "logprob", "doubled", "leak"],
)
def test_the_checker_counts_each_kind_of_harm(stream, free, counts):
    report = Report()
    node = {"running": 0, "waiting": 0, "blocks": {"total": 8, "free": free, "cached": 2, "quarantined": 0}}

    report.judge(0, read_answer(stream, streamed=True), read_answer(event() + LAST, streamed=True))
    report.audit({"requests": 0, "nodes": [node]})

    assert (report.lost, report.changed, report.leaked) == counts
    assert report.passed == (not any(counts))
