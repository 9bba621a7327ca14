"""The measurements of scale, at a small size."""

import json

import pytest

from support.run_script import python

pytestmark = pytest.mark.slow


def measure(*arguments, **sizes):
    result = python("-m", "scripts.measure", *arguments, f"--sizes={json.dumps(sizes)}")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_many_streams_at_once_each_get_their_own_tokens(tiny_model):
    figures = measure("streams", f"--model={tiny_model}", count=150, tokens=20, step_s=0.02)
    assert (figures["lost"], figures["recomputed"]) == (0, 0)
    assert figures["most_at_once"] > 1


def test_every_cost_of_a_simulated_cluster_is_counted():
    figures = measure("thousand-nodes", nodes=4)
    assert set(figures["cores"]) == {"token", "heartbeat", "request", "tick"}
    assert (figures["links"], figures["refused"]) == (4, 0)
