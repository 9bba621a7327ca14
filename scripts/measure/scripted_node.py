"""A node with the real protocol, scheduler and sockets, whose model only takes time."""

import contextlib
import multiprocessing
import time
from collections.abc import Iterator

from splitserve.core.sequence import Token
from splitserve.core.step import Chunk
from splitserve.launch.local_server import free_port
from splitserve.models.checkpoint.checkpoint import Checkpoint
from splitserve.options import EngineOptions
from splitserve.process.offer import offered_options, served_revision
from splitserve.protocol.messages import Role
from tests.support.simulated.fake_node import fake_node

MOST_SEQUENCES = 512
_BLOCKS, _STEP_TOKENS = 32768, 4096


def _revision_of(model: str) -> dict[str, str]:
    """What a coordinator of this model asks of its nodes."""
    options = EngineOptions(**offered_options(EngineOptions(model=model)))
    tokenizer = Checkpoint.open(options, weights=False).tokenizer_fingerprint
    return served_revision(options) | {"tokenizer": tokenizer}


def scripted_token(seed: int, position: int) -> int:
    """No two of the first 40,000 seeds begin alike, so a token in the wrong stream or place shows."""
    return 40 + (seed + position * (seed // 200 + 1)) % 200


class _Runner:
    def __init__(self, step_s: float) -> None:
        self._step_s = step_s
        self._last_step_at = 0.0

    def run(self, chunks: list[Chunk]) -> list[Token]:
        time.sleep(max(self._last_step_at + self._step_s - time.perf_counter(), 0))
        self._last_step_at = time.perf_counter()
        sequences = (chunk.sequence for chunk in chunks if chunk.samples)
        return [Token(scripted_token(each.params.seed, each.output_len)) for each in sequences]


def _run_node(role: Role, coordinator: str, revision: dict[str, str], step_s: float) -> None:
    limits = {"max_num_seqs": MOST_SEQUENCES, "max_tokens": _STEP_TOKENS}
    node = fake_node(coordinator, role, _Runner(step_s), _BLOCKS, step_s=step_s, revision=revision, **limits)
    with node as (loop, _):
        loop.run()


@contextlib.contextmanager
def scripted_nodes(model: str, roles: list[Role], step_s: float) -> Iterator[list[str]]:
    """A process for each role. Yields the flags of a coordinator that they will join."""
    revision, port = _revision_of(model), free_port()
    with contextlib.ExitStack() as stack:
        for role in roles:
            arguments = role, f"127.0.0.1:{port}", revision, step_s
            node = multiprocessing.get_context("spawn").Process(target=_run_node, args=arguments)
            node.start()
            stack.callback(node.join)
            stack.callback(node.kill)
        yield [f"--control-port={port}", f"--min-nodes={len(roles)}"]
