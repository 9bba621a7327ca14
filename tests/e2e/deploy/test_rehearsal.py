"""The manifests' own command lines, with a network namespace for each pod and the test as their kubelet."""

import contextlib
import json
import secrets
import urllib.request

import pytest

from splitserve.launch.options.api_key import KEY_VARIABLE
from support.answers import Client, answer_alone, join_chunks, random_prompt
from support.cluster.namespaces import Hosts
from support.cluster.processes import START_S, Command
from support.deploy.manifests import KUBERNETES, command_line, pod_of, rendered
from support.waiting import eventually


def mount(folder, name, text):
    """As a kubelet does: through two links, so that it can replace all of a volume's files at once."""
    (folder / "..now").mkdir(parents=True)
    (folder / "..now" / name).write_text(text)
    (folder / "..now" / name).chmod(0o440)
    (folder / "..data").symlink_to("..now")
    (folder / name).symlink_to(f"..data/{name}")


@pytest.mark.slow
def test_pods_pass_their_probes_serve_and_drain(tiny_model, alone, tmp_path):
    pods = {part: pod_of(rendered(), part) for part in ("coordinator", "prefill", "decode")}
    api_key = secrets.token_hex(16)
    mount(tmp_path / "key", "cluster.key", secrets.token_hex(32))
    mount(tmp_path / "config", "config.yaml", (KUBERNETES / "base/config.yaml").read_text())

    def start(part, *more, env=None):
        words = command_line(pods[part], f"{part}-pod", hosts.address(part))
        words = [word.replace("/etc/splitserve", str(tmp_path)) for word in words]
        words = [word.replace("splitserve-control", hosts.address("coordinator")) for word in words]
        return stack.enter_context(Command(*words, *more, env=env, prefix=hosts.prefix(part)))

    def passes(part, probe):
        (container,) = pods[part]["containers"]
        request = container[f"{probe}Probe"]["httpGet"]
        (port,) = (port["containerPort"] for port in container["ports"] if port["name"] == request["port"])
        try:
            with urllib.request.urlopen(f"http://{hosts.address(part)}:{port}{request['path']}", timeout=5):
                return True
        except OSError:
            return False

    with Hosts("kubelet", *pods) as hosts, contextlib.ExitStack() as stack, hosts.inside("kubelet"):
        small = ["--served-model-name=m", "--device=cpu", "--num-gpu-blocks-override=256"]
        start("coordinator", tiny_model, *small, env={KEY_VARIABLE: api_key})
        eventually(lambda: passes("coordinator", "startup"), START_S)
        assert passes("coordinator", "liveness")
        assert not passes("coordinator", "readiness")
        _, decode = (start(role, "--threads=1") for role in ("prefill", "decode"))
        for part in pods:
            eventually(lambda part=part: passes(part, "readiness"), START_S)
            assert passes(part, "startup")
            assert passes(part, "liveness")

        client = Client(f"http://{hosts.address('coordinator')}:8000")
        client.openai.api_key = api_key

        def cluster():
            request = urllib.request.Request(f"{client.url}/cluster", headers={"x-api-key": api_key})
            with urllib.request.urlopen(request, timeout=30) as response:
                return json.load(response)

        eventually(
            lambda: [(link["transport"], link["state"]) for link in cluster()["links"]] == [("zmq", "up")]
        )
        prompt = random_prompt(70, 0)
        expected = answer_alone(alone, prompt, max_tokens=900)
        stream = client.create(prompt, stream=True, max_tokens=900)
        begun = [next(stream), next(stream)]
        decode.process.terminate()
        assert join_chunks([*begun, *stream]) == expected
        assert decode.process.wait(pods["decode"]["terminationGracePeriodSeconds"]) == 0
        assert [node["id"] for node in cluster()["nodes"]] == ["prefill-pod"]
        assert cluster()["failovers"] == 0
