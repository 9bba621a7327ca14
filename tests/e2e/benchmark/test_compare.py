import json

import numpy as np
import pytest
from typer.testing import CliRunner

import splitserve
from splitserve import SetupError
from splitserve.cli.app import app


def result(seed, slower=1.0, errors=0, count=200, load_seed=0, noise=0.03):
    """Latencies follow the lengths of the prompts, and differ a little from run to run."""
    prompts = np.random.default_rng(load_seed).lognormal(6, 0.8, count).astype(int)
    latencies = (slower * prompts * np.random.default_rng(seed).lognormal(0, noise, count)).tolist()
    failures = ["HTTP 500" if index % 4 == 0 and index < 4 * errors else None for index in range(count)]
    times = [None if failure else time for failure, time in zip(failures, latencies, strict=True)]
    columns = {"at_s": list(range(count)), "prompt_tokens": prompts.tolist(), "output_tokens": [9] * count}
    columns |= {f"{metric}_ms": times for metric in ("ttft", "tpot", "itl", "e2el")}
    return {"version": 1, "per_request": columns | {"failure": failures}}


@pytest.mark.parametrize(
    ("slower", "threshold", "verdict"),
    [(1, 10, "within"), (1.2, 10, "worse"), (1.2, 30, "within"), (0.8, 10, "better")],
)
def test_a_change_is_measured_and_judged(slower, threshold, verdict):
    compared = splitserve.compare(result(1), result(2, slower), threshold=threshold, metrics=["ttft"])
    row = compared["figures"]["p95_ttft_ms"]
    low, high = row["change_interval"]
    assert low < 100 * (slower - 1) < high < low + 20
    assert (row["verdict"], compared["passed"]) == (verdict, verdict != "worse")
    assert row["base"] == np.percentile(result(1)["per_request"]["ttft_ms"], 95)


def test_chance_alone_seldom_fails():
    pairs = [(result(0, load_seed=seed), result(0, load_seed=100 + seed)) for seed in range(40)]
    outcomes = [splitserve.compare(*pair, metrics="ttft") for pair in pairs]
    verdicts = [outcome["figures"]["p95_ttft_ms"]["verdict"] for outcome in outcomes]
    assert verdicts.count("worse") <= 3 < verdicts.count("unclear")
    assert "differ in lengths" in outcomes[0]["notes"][0]


@pytest.mark.parametrize(("before", "after", "passed"), [(0, 1, False), (5, 6, True), (2, 45, False)])
def test_errors_are_judged(before, after, passed):
    compared = splitserve.compare(result(1, errors=before), result(1, errors=after))
    assert compared["figures"]["error_percent"]["change"] == pytest.approx((after - before) / 2)
    assert compared["regressions"] == ([] if passed else ["error_percent"])


@pytest.mark.parametrize("command", [["compare"], ["bench", "compare"]])
def test_the_command_reads_what_bench_writes(server, tmp_path, command):
    base, new, output = (str(tmp_path / name) for name in ("base", "new", "output"))
    small = {"base_url": server.url, "random_input_len": 9, "random_output_len": 3, "num_warmups": 0}
    splitserve.bench(**small, output=base)
    server.coordinator.play(RuntimeError("a node died"))
    splitserve.bench(**small, output=new)
    same = CliRunner().invoke(app, [*command, base, base], catch_exceptions=False)
    assert (same.exit_code, "16 requests are too few" in same.stdout) == (0, True)
    done = CliRunner().invoke(app, [*command, base, new, "--output", output], catch_exceptions=False)
    assert (done.exit_code, done.stdout.splitlines()[-1].split()[-1]) == (4, "error_percent.")
    saved = json.loads((tmp_path / "output").read_text(), parse_constant=pytest.fail)
    assert (saved["version"], saved["figures"]["error_percent"]["new"]) == (1, 100)
    assert CliRunner().invoke(app, [*command, base]).exit_code == 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b", "line 1: .* not valid JSON"),
        ('{"completed": 3}', "no 'per_request'"),
        (json.dumps(result(0, count=2)) * 2, "holds 2 results"),
        (json.dumps(result(0, count=2) | {"version": 2}), "version 2"),
        (json.dumps(result(0, count=2) | {"trials": []}), "is a search"),
        (json.dumps(result(0, count=2, slower=np.nan)), "damaged at per_request.ttft_ms.0"),
        (json.dumps(result(0, count=1, errors=1)), "Every request of .* failed"),
        (json.dumps(result(0, count=2)).replace("[0, 1]", "[NaN, 1]"), "damaged at per_request.at_s.0"),
    ],
    ids=range(8),
)
def test_a_file_that_cannot_be_compared_gets_its_cause(tmp_path, content, message):
    (tmp_path / "r").write_text(content)
    with pytest.raises(SetupError, match=message):
        splitserve.compare(tmp_path / "r", result(0))


def test_a_repeated_flag_adds_to_the_metrics(tmp_path):
    paths = [tmp_path / name for name in ("base.json", "new.json", "out.json")]
    for path, content in zip(paths, (result(1), result(2, 1.5)), strict=False):
        path.write_text(json.dumps(content))
    flags = ["--metrics=ttft", "--metrics=tpot", f"--output={paths[2]}"]
    CliRunner().invoke(app, ["compare", *map(str, paths[:2]), *flags], catch_exceptions=False)
    assert json.loads(paths[2].read_text())["regressions"] == ["p95_ttft_ms", "p95_tpot_ms"]
