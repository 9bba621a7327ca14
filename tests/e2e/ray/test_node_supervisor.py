"""Keeping a node's process running on its host."""

import os
from pathlib import Path

import pytest

from splitserve.launch.ray.node_supervisor import NodeSupervisor
from support.cluster.scripted_node import ScriptedNode


@pytest.mark.timeout(120)
def test_a_node_is_restarted_until_it_drains(tmp_path, monkeypatch):
    monkeypatch.setattr("splitserve.launch.ray.node_supervisor._PROBE_S", 0.05)
    monkeypatch.setattr("splitserve.launch.ray.node_supervisor._EXIT_S", 0)
    monkeypatch.setattr("splitserve.launch.child._FIRST_BACK_OFF_S", 0.01)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
    script = tmp_path / "script"
    script.write_text("refuse wedge freeze drain")
    supervisor = NodeSupervisor(ScriptedNode(name="node-0", script=str(script)), 0.5)
    events = []
    while ("drained", "") not in events:
        events += supervisor.events(1)
    killed = ("error", "it was killed for being silent longer than --node-timeout-s.")
    assert [event for event in events if event[0] != "output"] == [
        ("error", "Too little memory."),
        ("restarting", "0.01"),
        killed,
        ("restarting", "0.02"),
        killed,
        ("restarting", "0.04"),
        ("drained", ""),
    ]
    assert [text for kind, text in events if kind == "output"][:2] == [
        "to refuse with a pool of None",
        "to wedge with a pool of 7",
    ]
