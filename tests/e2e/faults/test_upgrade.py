"""Real nodes of two revisions, whose weights differ."""

import shutil
import signal

import openai
import pytest

from splitserve.launch.local_server import free_port
from splitserve.node.machine import NodeMachine
from support.answers import answer_alone, join_chunks, random_prompt
from support.cluster.forked import Forked, after_ten_tokens, forked_node
from support.cluster.threaded_cluster import ThreadedCoordinator
from support.engine.tiny_models import TOKENIZER_SIZE, write_tiny_llama
from support.waiting import eventually

PROMPT = random_prompt(40, 0)


@pytest.mark.slow
def test_the_last_old_node_finishes_its_stream_and_the_new_one_takes_over(tiny_model, alone, tmp_path):
    other = shutil.copytree(tiny_model, tmp_path / "other")
    write_tiny_llama(other, seed=1, vocab_size=TOKENIZER_SIZE + 13)
    port = free_port()
    address, flags = f"127.0.0.1:{port}", ["--served-model-name=m", "--port=0", f"--control-port={port}"]
    with (
        Forked("coordinator", tiny_model, *flags, "--node-timeout-s=600", "--shutdown-timeout=0") as head,
        forked_node(address, tiny_model, "mixed", freeze_at=(NodeMachine, "plan", after_ten_tokens)) as old,
    ):
        client = head.wait_until_ready()
        stream = client.create(PROMPT, stream=True, max_tokens=100)
        old.wait_until_frozen()
        with forked_node(address, other, "mixed", "--revision-name=v2"):
            client.wait_for_nodes(2, links=0)
            assert client.post("/cluster/traffic?weights=default:1,v2:0") == 200
            new = client.answer(PROMPT, headers={"x-splitserve-revision": "v2"})
            assert new != answer_alone(alone, PROMPT)
            assert client.post("/cluster/traffic?weights=auto") == 200
            assert client.post("/cluster/nodes/node-0/drain") == 202
            assert client.answer(PROMPT) == new
            old.process.send_signal(signal.SIGCONT)
            assert join_chunks(stream) == answer_alone(alone, PROMPT, max_tokens=100)
            eventually(lambda: old.process.poll() == 0)
            eventually(lambda: [each["name"] for each in client.cluster()["revisions"]] == ["v2"])


@pytest.mark.slow
def test_a_canary_with_a_short_context_limits_only_its_own_requests(tiny_model):
    v2 = "--revision-name=v2", "--max-model-len=48"
    sizes = "-tp", "1", "--prefill-tensor-parallel-size=7"  # another role's, and one that the model refuses
    with (
        ThreadedCoordinator(tiny_model) as head,
        forked_node(head.address, tiny_model, "mixed"),
        forked_node(head.address, tiny_model, "mixed", *v2, *sizes),
    ):
        head.client.wait_for_nodes(2, links=0)
        create = head.client.openai.completions.with_raw_response.create

        def served(prompt, stream=False, **more):
            reply = create(
                model="m",
                prompt=prompt,
                max_tokens=20,
                stream=stream,
                extra_body={"ignore_eos": True},
                **more,
            )
            tokens = len(list(reply.parse())) if stream else reply.parse().usage.completion_tokens
            return reply.headers["x-splitserve-revision"], tokens

        assert {served(PROMPT) for _ in range(4)} == {("default", 20), ("v2", 8)}
        assert {served(PROMPT * 2, stream=True) for _ in range(4)} == {("default", 20)}
        assert {served([PROMPT, PROMPT * 2]) for _ in range(4)} == {("default", 40)}
        with pytest.raises(openai.BadRequestError, match="context length of the revision v2 is 48 tokens"):
            served(PROMPT * 2, extra_headers={"x-splitserve-revision": "v2"})


@pytest.mark.slow
def test_nodes_of_unlike_sizes_share_a_revision(tiny_model):
    v2 = "--revision-name=v2", "--kv-cache-dtype=float32"
    with (
        ThreadedCoordinator(tiny_model) as head,
        forked_node(head.address, tiny_model, "decode"),
        forked_node(head.address, tiny_model, "prefill", *v2, "--tensor-parallel-size=2"),
        forked_node(head.address, tiny_model, "decode", *v2),
    ):
        head.client.wait_for_nodes(3, links=1)
        head.client.answer(PROMPT, headers={"x-splitserve-revision": "v2"})

        def receivers():
            nodes = head.client.cluster()["nodes"]
            return [(n["revision"], n["prompt_tokens_computed"]) for n in nodes if n["kv_bytes_received"]]

        eventually(lambda: receivers() == [("v2", 0)])
