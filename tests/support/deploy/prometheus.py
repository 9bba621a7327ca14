"""The files in deploy/, and a real Prometheus that uses them."""

import contextlib
import json
import shutil
import subprocess
import urllib.parse
from pathlib import Path

import pytest
import yaml

from splitserve.launch.local_server import free_port

from ..answers import request

DEPLOY = Path(__file__).parents[3] / "deploy"
_VARIABLES = {"$model_name": "m", "$instance": ".*", "$quantile": "0.95", "$__rate_interval": "1m"}


def program(name):
    return shutil.which(name) or pytest.skip(f"needs {name} on the PATH, as from Debian's prometheus package")


def dashboard_queries():
    dashboard = json.loads((DEPLOY / "grafana-dashboard.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", ())]
    for variable, value in _VARIABLES.items():
        queries = [query.replace(variable, value) for query in queries]
    return queries


def rules():
    groups = yaml.safe_load((DEPLOY / "rules.yml").read_text())["groups"]
    return [rule for group in groups for rule in group["rules"]]


@contextlib.contextmanager
def scraping(url, folder):
    """Runs the sample configuration, sped up, against `url`. Yields a function that evaluates a query."""
    config = yaml.safe_load((DEPLOY / "prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
    config["rule_files"] = [str(DEPLOY / name) for name in config["rule_files"]]
    config["scrape_configs"][0]["static_configs"][0]["targets"] = [url.removeprefix("http://")]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_port()}"
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]

    def evaluate(query):
        """Its values; none while Prometheus starts."""
        path = f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': query})}"
        try:
            response = request("GET", path)
        except OSError:
            return []
        result = response.json()["data"]["result"] if response.status == 200 else []
        return [float(series["value"][1]) for series in result]

    with subprocess.Popen([program("prometheus"), *flags], cwd=folder) as process:
        try:
            yield evaluate
        finally:
            process.terminate()
