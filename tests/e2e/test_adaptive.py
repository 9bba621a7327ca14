"""Adaptive placement with real kernels: borrowed cores, changed roles and fetched history change no bit."""

import openai
import pytest

from splitserve.coordinator.rpc.messages import SetRole
from support.answers import answer_alone
from support.cluster.threaded_cluster import ThreadedCoordinator, ThreadedNode

SAMPLED = {"temperature": 0.9, "seed": 5, "max_tokens": 24}
PROMPT = list(range(3, 60))


def test_borrowed_cores_and_changed_roles_give_the_same_answer(tiny_model, alone):
    expected = answer_alone(alone, PROMPT, **SAMPLED)
    with (
        ThreadedCoordinator(tiny_model, 2, slo_ttft_ms=600_000, slo_tpot_ms=60_000) as coordinator,
        ThreadedNode(coordinator, tiny_model, "prefill", max_threads=2) as first,
        ThreadedNode(coordinator, tiny_model, "decode", max_threads=2) as second,
    ):
        client = coordinator.client
        client.wait_for_nodes(2, links=1)
        assert client.answer(PROMPT, **SAMPLED) == expected
        assert 2 in (first.engine.role_policy.threads, second.engine.role_policy.threads)

        async def swap():
            coordinator.coordinator.handle(SetRole("node-0", "decode"))
            coordinator.coordinator.handle(SetRole("node-1", "prefill"))

        coordinator.run(swap()).result()
        assert client.answer(PROMPT, **SAMPLED) == expected
        with pytest.raises(openai.RateLimitError, match="Even an idle node") as refusal:
            client.create(PROMPT, headers={"x-llm-d-slo-ttft-ms": "0.001"})
        assert refusal.value.response.headers["retry-after"] == "60"
