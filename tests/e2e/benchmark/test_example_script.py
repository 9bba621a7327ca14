"""scripts/trace_to_deployment.py, with its measuring and planning already done."""

import splitserve
from scripts import trace_to_deployment


def test_it_sets_the_plan_beside_the_benchmark(server, tmp_path, monkeypatch, capsys):
    (tmp_path / "log.csv").write_text("time_s,input_tokens,output_tokens\n0,90,15\n")
    best = {"command": "platform", "devices": 1, "attainment": 0.97}  # any module that ends at once
    monkeypatch.setattr(splitserve, "profile", lambda **_: {})
    monkeypatch.setattr(splitserve, "plan", lambda **_: {"verdict": "", "recommendation": best})
    monkeypatch.setattr("sys.argv", ["", "log.csv", f"--port={server.url.rpartition(':')[2]}"])
    monkeypatch.chdir(tmp_path)
    assert trace_to_deployment.main() in (0, 4)
    assert "Within the SLO: 97% planned, " in capsys.readouterr().out
