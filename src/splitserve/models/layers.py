"""The layers that families of models share. They own weights; a `Workspace` owns everything that changes."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol

from torch import Tensor

from splitserve.kernels.interface import Batch, HeadNorms, Heads, Kernels, Matrix, Norm, Update

if TYPE_CHECKING:  # so that a model can run where pydantic is not installed
    from splitserve.models.config import ModelConfig


class Workspace:
    """The batch, and a buffer for each activation. Every layer and every step reuses them."""

    def __init__(
        self, kernels: Kernels, config: "ModelConfig", heads: Heads, batch: Batch, rotations: Tensor | None
    ) -> None:
        self.kernels = kernels
        self.heads = heads
        self.batch = batch
        self.rotations = rotations
        tokens, samples = len(batch.token_ids), len(batch.sample_rows)
        # The residual sums every layer's output, so 16 bits would lose the small terms or overflow.
        self.residual = kernels.buffer(tokens, config.hidden_size, wide=True)
        self.sampled_residual = kernels.buffer(samples, config.hidden_size, wide=True)
        self.normed = kernels.buffer(tokens, config.hidden_size)
        self.qkv = kernels.buffer(tokens, heads.qkv_width)
        self.attended = kernels.buffer(tokens, heads.query_width)
        self.inner = kernels.buffer(tokens, config.intermediate_size)
        self.logits = kernels.buffer(samples, config.vocab_size)


class Model(Protocol):
    def forward(self, work: Workspace, pool: Tensor) -> None:
        """Write the batch's KV to `pool`, [block, layer, kv head, ...], and fill `work.logits`."""


@dataclass(frozen=True)
class Embedding:
    table: Matrix
    positions: Tensor | None
    """Learned positions, [position, hidden]. They are few, so they are never quantised."""

    def add_positions(self, work: Workspace) -> None:
        if self.positions is not None:
            batch = work.batch
            work.kernels.gather(self.positions, batch.positions, work.residual, batch.num_tokens, add=True)


@dataclass(frozen=True)
class Attention:
    """Grouped-query attention, with rotary positions if the workspace has them."""

    qkv: Matrix
    output: Matrix
    head_norms: HeadNorms | None
    window: int | None

    def __call__(self, work: Workspace, x: Tensor, cache: Tensor, *, samples_only: bool) -> Update:
        """Every row of `x` is cached. With `samples_only`, the result has only the rows that sample."""
        kernels, batch = work.kernels, work.batch
        heads = work.heads if self.window is None else replace(work.heads, window=self.window)
        kernels.linear(x, self.qkv, work.qkv, batch.num_tokens)  # [tokens, (heads + 2 kv heads) * dim]
        kernels.rope_and_cache(work.qkv, work.rotations, cache, heads, batch, self.head_norms)
        kernels.attention(work.qkv, cache, heads, batch, work.attended, samples_only=samples_only)
        return Update(work.attended, self.output)  # [rows, hidden]


@dataclass(frozen=True)
class MLP:
    """down(silu(gate(x)) * up(x)) if `up` is gated, and otherwise down(gelu(up(x)))."""

    up: Matrix
    down: Matrix

    def __call__(self, work: Workspace, x: Tensor, rows: Tensor) -> Update:
        work.kernels.linear(x, self.up, work.inner, rows, gelu=not self.up.gated)  # [rows, intermediate]
        return Update(work.inner, self.down)  # [rows, hidden]


@dataclass(frozen=True)
class Head:
    """The last norm and the projection onto the vocabulary. Its input is the rows that sample."""

    norm: Norm
    projection: Matrix
