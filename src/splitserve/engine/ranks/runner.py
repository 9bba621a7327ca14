"""The runner of one rank of several. Rank 0 has the sequences and samples, and the others follow it."""

import contextlib
from collections.abc import Iterator

from splitserve.core.sequence import Token
from splitserve.core.step import BlockCopy, Chunk
from splitserve.engine.inputs import Step
from splitserve.engine.ranks.collectives import Collectives
from splitserve.engine.ranks.commands import (
    Command,
    CommandChannel,
    CopyBlocks,
    MeasureBudget,
    Run,
    UseThreads,
    WarmUp,
)
from splitserve.engine.ranks.micro_batches import micro_batches
from splitserve.engine.runner import ModelRunner

_FEWEST_TOKENS = {"cpu": 12, "cuda": 256}
"""Of a micro-batch: about where arithmetic comes to outweigh the reading of the weights."""


class RankRunner(ModelRunner):
    feeds_unread_tokens = False

    def join(self, peers: Collectives) -> None:
        self.peers = peers
        self.followers: CommandChannel | None = None
        """The leader's, to be set before its first step."""
        self._collects = peers.shard.rank == 0 and peers.shard.sharding.pipeline > 1
        if self._collects:  # each micro-batch overwrites the workspace's logits
            self._logits = self._work.kernels.buffer(*self._logits.shape)

    def execute(self, command: Command) -> list[int]:
        """On a follower."""
        match command:
            case Run():
                self._run(command.steps)
            case CopyBlocks():
                self.copy_blocks(command.copies)
            case UseThreads():
                super().use_threads(command.count)
            case WarmUp():
                self.warm_up()
            case MeasureBudget():
                return list(self.device_budget())
        return []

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
                self.followers.broadcast(Run(steps))
            self._run(steps)

    def device_budget(self) -> tuple[int, int]:
        """That of the rank with least."""
        with self._together(MeasureBudget()) as budgets:
            own = super().device_budget()
        default_bytes, most_bytes = map(min, zip(own, *budgets, strict=True))
        return default_bytes, most_bytes

    def warm_up(self) -> None:
        with self._together(WarmUp()):
            super().warm_up()

    def copy_blocks(self, copies: list[BlockCopy]) -> None:
        with self._together(CopyBlocks(copies)):
            super().copy_blocks(copies)

    def use_threads(self, count: int) -> None:
        """`count` is for the whole node."""
        each = self.peers.shard.sharding.threads_of_a_rank(count)
        with self._together(UseThreads(each)):
            super().use_threads(each)

    def close(self) -> None:
        super().close()
        self.peers.close()

    def _run(self, steps: list[Step]) -> None:
        replay, rows = self._attached(), 0
        for step in steps:
            self._inputs.load(step)
            replay(step.shape)
            if self._collects:
                made = self._work.logits[: step.shape.samples, : self._logits.shape[1]]
                self._logits[rows : rows + len(made)] = made
            rows += step.shape.samples
        self._unsampled = rows

    @contextlib.contextmanager
    def _together(self, command: Command) -> Iterator[list[list[int]]]:
        """Every rank runs the body, and makes up its steps for itself. It yields their answers, to come."""
        followers, self.followers = self.followers, None
        answers: list[list[int]] = []
        try:
            if followers:
                followers.broadcast(command)
            yield answers
            if followers:
                answers += followers.answers()
        finally:
            self.followers = followers
