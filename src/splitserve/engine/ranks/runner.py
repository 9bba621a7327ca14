"""The runner of one rank of several. Rank 0 has the sequences and samples, and the others follow it."""

from typing import TYPE_CHECKING, Any

from splitserve.core.sequence import Token
from splitserve.core.step import BlockCopy, Chunk
from splitserve.engine.inputs import Step
from splitserve.engine.ranks.collectives import Collectives
from splitserve.engine.ranks.micro_batches import micro_batches
from splitserve.engine.runner import ModelRunner

if TYPE_CHECKING:
    from splitserve.engine.ranks.followers import Followers

_FEWEST_TOKENS = {"cpu": 12, "cuda": 256}
"""Of a micro-batch: about where arithmetic comes to outweigh the reading of the weights."""


class RankRunner(ModelRunner):
    feeds_unread_tokens = False

    def join(self, peers: Collectives) -> None:
        self.peers = peers
        self.followers: Followers | None = None
        """The leader's, to be set before its first step."""
        self._collects = peers.shard.rank == 0 and peers.shard.sharding.pipeline > 1
        if self._collects:  # each micro-batch overwrites the workspace's logits
            self._logits = self._work.kernels.buffer(*self._logits.shape)

    def run(self, chunks: list[Chunk]) -> list[Token]:
        if self.peers.shard.rank == 0:
            return super().run(chunks)
        self.forward(chunks)
        return []

    def forward(self, chunks: list[Chunk]) -> None:
        self._attached()
        self._unsampled = 0
        if chunks:
            batches = micro_batches(
                chunks, self.peers.shard.sharding.pipeline, _FEWEST_TOKENS[self.device.type]
            )
            steps = [self._inputs.describe(batch, {}) for batch in batches]
            if self.followers:
                self.followers.run_steps(steps)
            self.run_steps(steps)

    def device_budget(self) -> tuple[int, int]:
        """That of the rank with least."""
        default_bytes, most_bytes = map(min, zip(*self._on_every_rank("device_budget"), strict=True))
        return default_bytes, most_bytes

    def warm_up(self) -> None:
        self._on_every_rank("warm_up")

    def copy_blocks(self, copies: list[BlockCopy]) -> None:
        self._on_every_rank("copy_blocks", copies)

    def use_threads(self, count: int) -> None:
        """`count` is for the whole node."""
        if self.followers:
            self.followers.call("use_threads", count)
            self.followers.replies()
        super().use_threads(self.peers.shard.sharding.threads_of_a_rank(count))

    def close(self) -> None:
        super().close()
        self.peers.close()

    def run_steps(self, steps: list[Step]) -> None:
        replay, rows = self._attached(), 0
        for step in steps:
            self._inputs.load(step)
            replay(step.shape)
            if self._collects:
                made = self._work.logits[: step.shape.samples, : self._logits.shape[1]]
                self._logits[rows : rows + len(made)] = made
            rows += step.shape.samples
        self._unsampled = rows

    def _on_every_rank(self, method: str, *arguments: Any) -> list[Any]:
        """Each rank's result. Meanwhile the leader sends no steps, since each rank makes up the same ones."""
        followers, self.followers = self.followers, None
        try:
            if followers:
                followers.call(method, *arguments)
            return [getattr(super(), method)(*arguments), *(followers.replies() if followers else ())]
        finally:
            self.followers = followers
