"""What a client sees when its node is killed or drained, under `serve` with one node of each role."""

import contextlib
import http.client
import importlib.util
import itertools
import json
import os
import random
import signal
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from scripts.measure.running import Server, running
from scripts.measure.servers import SPLIT
from splitserve import LLM, SamplingParams

_SAMPLING = {"temperature": 0.9, "seed": 1, "ignore_eos": True, "logprobs": 0}
_TOKENS_AFTERWARDS = 20
_WAIT_S = 120.0


class Case(NamedTuple):
    name: str
    role: str
    signal: int
    prompt_len: int
    output_len: int
    """When the signal is sent. With 0, that is as soon as some KV has crossed."""
    flags: tuple[str, ...] = ()

    @property
    def prompt(self) -> list[int]:
        """No other case's, so that no cache holds more than this request put there."""
        return random.Random(self.name).choices(range(3, 256), k=self.prompt_len)

    @property
    def sampling(self) -> dict[str, Any]:
        return _SAMPLING | {"max_tokens": self.output_len + _TOKENS_AFTERWARDS}


CASES = (
    Case("decode_killed_250+50", "decode", signal.SIGKILL, 250, 50),
    Case("decode_killed_50+250", "decode", signal.SIGKILL, 50, 250),
    Case("decode_drained_50+250", "decode", signal.SIGTERM, 50, 250),  # it is not restarted
    # In one step, all of the KV and the first token would cross together.
    Case("prefill_killed_300+0", "prefill", signal.SIGKILL, 300, 0, ("--max-num-batched-tokens=64",)),
)


def failover(model: str, transports: tuple[str, ...] = ("shm", "ucx", "zmq")) -> dict[str, Any]:
    """A sampled stream's longest pause when its node is killed or drained at 300 tokens of context.

    A pause runs from one token to the next or, before the first token, from the signal.
    """
    with LLM(model, enable_prefix_caching=False) as llm:
        results = [llm.generate([c.prompt], SamplingParams(**c.sampling), use_tqdm=False) for c in CASES]
    texts = [result.outputs[0].text for (result,) in results]
    figures: dict[str, dict[str, Any]] = {}
    for transport in transports:
        if transport == "ucx" and not importlib.util.find_spec("nixl_cu12"):
            continue
        figures[transport] = {}
        for flags, cases in itertools.groupby(zip(CASES, texts, strict=True), lambda pair: pair[0].flags):
            with running("serve", model, *SPLIT, f"--transport={transport}", *flags) as server:
                figures[transport] |= {case.name: _disturb(server, case, text) for case, text in cases}
    return figures


def _disturb(server: Server, case: Case, expected: str) -> dict[str, float]:
    _wait(lambda: [link["state"] for link in server.cluster()["links"]] == ["up"])
    server.token_times(list(range(3, 35)), 8)  # a restarted node's first steps are slow
    before, pid = server.cluster(), _node(server, case.role)["pid"]
    received = _node(server, "decode")["kv_bytes_received"]
    with _stream(server, case) as stream:
        pieces = list(itertools.islice(stream, case.output_len))
        if not pieces:
            _wait(lambda: _node(server, "decode")["kv_bytes_received"] > received)
            pieces = [(time.perf_counter(), "")]
        os.kill(pid, case.signal)
        pieces += stream
    after = server.cluster()
    if "".join(text for _, text in pieces) != expected:
        raise RuntimeError(f"{case.name}: the text changed")
    counters = ("moved",) if case.signal == signal.SIGTERM else ("failovers", "failed_transfers")
    if all(after[name] == before[name] for name in counters):
        raise RuntimeError(f"{case.name}: the signal missed the request")
    gaps = sorted(later - earlier for (earlier, _), (later, _) in itertools.pairwise(pieces))
    return {"longest_pause_s": gaps[-1], "usual_gap_s": gaps[len(gaps) // 2]}


@contextlib.contextmanager
def _stream(server: Server, case: Case) -> Iterator[Iterator[tuple[float, str]]]:
    """Each token's time of arrival, and its text."""
    body = case.sampling | {"prompt": case.prompt, "stream": True}
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=_WAIT_S)) as link:
        link.request("POST", "/v1/completions", json.dumps(body))
        events = (json.loads(line[6:]) for line in link.getresponse() if line.startswith(b"data: {"))
        yield ((time.perf_counter(), event["choices"][0]["text"]) for event in events)


def _node(server: Server, role: str) -> dict[str, Any]:
    return next(node for node in server.cluster()["nodes"] if node["role"] == role)


def _wait(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _WAIT_S
    while not condition():
        if time.monotonic() > deadline:
            raise RuntimeError(f"the cluster made no progress in {_WAIT_S:g} s")
        time.sleep(0.02)
