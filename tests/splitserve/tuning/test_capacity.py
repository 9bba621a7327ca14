"""What a plan and a simulation make of the coordinator's and the API's own CPU time."""

import json
import shlex
from pathlib import Path

import pytest
import typer

import splitserve
from splitserve.command.app import app
from splitserve.tuning.html.page import render_report
from splitserve.tuning.planning.text import format_plan
from splitserve.tuning.simulation.capacity import MOST_LOAD, CpuLoad, Traffic
from splitserve.tuning.simulation.text import format_simulation
from splitserve.tuning.traces.trace import Trace, TraceRequest
from tests.splitserve.tuning.test_planning import LLAMA_8B, folder, settings_of

BUSY = {"workload": "code-qa", "request_rate": 500, "num_prompts": 500, "hardware": "h100"}
BUSY |= {"max_input_len": 100, "max_output_len": 20, "slo_ttft_ms": 500}


@pytest.fixture
def model(tmp_path):
    return folder(tmp_path, LLAMA_8B)


def flags_of(command):
    name, *words = shlex.split(command.splitlines()[2], comments=True)[1:]
    return typer.main.get_command(app).commands[name].make_context(name, words).params


def test_400_azure_requests_a_second_need_several_of_each():
    azure = Traffic(400, 400 * 1155, 106_000)
    assert (CpuLoad.of(azure).coordinators, CpuLoad.of(azure).api_server_count) == (3, 8)
    each = CpuLoad.of(azure, clusters=3, nodes=5, steps_per_s=60)
    assert (each.coordinators, each.api_server_count) == (1, 3)


def test_nodes_cost_their_coordinator_even_when_idle():
    quiet, busy = Traffic(1, 100, 100), Traffic(20, 2000, 10_000)
    assert CpuLoad.of(quiet, nodes=50, steps_per_s=100).coordinators == 1
    assert CpuLoad.of(busy, nodes=50, steps_per_s=100).coordinators == 2
    assert CpuLoad.of(quiet, nodes=1000).coordinators == 3


def test_the_busiest_seconds_count_and_not_the_mean():
    times = [*range(100), *(100 + n / 100 for n in range(900)), *range(120, 200)]
    peak = Traffic.at_peak(Trace("burst", [TraceRequest(at_s, 50, 5) for at_s in times]))
    assert peak == pytest.approx((90.1, 4505, 450.5))


def test_a_plan_prints_enough_clusters_and_api_processes_and_checks_what_it_prints(model):
    result = splitserve.plan(model, spare_nodes=0, **BUSY)
    best = result["recommendation"]
    assert (result["version"], best["clusters"], best["api_server_count"]) == (2, 2, 2)
    assert max(best["coordinator_load"], best["api_server_load"]) <= MOST_LOAD
    assert best["command"].startswith("# Start 2 clusters")
    flags = flags_of(best["command"])
    assert (flags["api_server_count"], 2 * flags["mixed_nodes"]) == ("2", best["devices"])
    assert best["price_per_hour"] == 2.5 * best["devices"]
    assert "Cheapest: 2 clusters, each of" in format_plan(result)
    again = splitserve.simulate(model, clusters=2, **settings_of(best), **BUSY)
    assert (again["slo_met"], again["completed"]) == (True, 500)
    assert again["percentiles_ms"] == best["percentiles_ms"]
    assert "for 2 clusters" in splitserve.plan(model, max_devices=1, **BUSY)["verdict"]


def test_a_plan_adds_a_cluster_for_what_its_nodes_cost(model):
    load = BUSY | {"request_rate": 350, "num_prompts": 350}
    assert CpuLoad.of(Traffic(350, 35_000, 7000)).coordinators == 1
    best = splitserve.plan(model, spare_nodes=1, **load)["recommendation"]
    assert (best["clusters"], best["spare_nodes"], best["spare_devices"]) == (2, 1, 2)


def test_clusters_share_no_work(model):
    load = {"workload": "code-qa", "request_rate": float("inf"), "hardware": "h100", "mixed_nodes": 1}
    load |= {"max_input_len": 800, "max_output_len": 2}
    alone = splitserve.simulate(model, num_prompts=4, **load)
    three = splitserve.simulate(model, num_prompts=12, clusters=3, **load)
    for name in ("mean_ttft_ms", "busy", "coordinator_load"):
        assert three[name] == pytest.approx(alone[name])


def test_a_simulation_misses_the_slo_if_its_coordinator_cannot_keep_up(model):
    load = BUSY | {"request_rate": 700, "num_prompts": 700, "max_input_len": 10, "max_output_len": 2}
    result = splitserve.simulate(model, mixed_nodes=2, **load)
    assert (result["attainment"], result["slo_met"]) == (1, False)
    assert "--clusters" in format_simulation(result)
    assert "the coordinator cannot keep up" in format_simulation(result)


def test_a_plan_of_version_1_still_opens():
    saved = json.loads(Path(__file__).with_name("plan_version_1.json").read_text())
    assert saved["version"] == 1
    assert saved["recommendation"]["command"] in format_plan(saved)
    assert saved["verdict"] in render_report(saved)
