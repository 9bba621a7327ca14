"""Executes the scheduler's steps: describes the batch, replays the forward pass and samples."""

from collections.abc import Callable

import torch

from paged_engine.core.sampling_params import SamplingParams
from paged_engine.core.sequence import Sequence, Token
from paged_engine.core.step import Chunk
from paged_engine.models.layers import Model, Workspace
from paged_engine.sampler import sample


class ModelRunner:
    """A loaded model. Call `attach`, then `warm_up`, then `run` for each step, and `close` at the end."""

    def __init__(
        self,
        model: Model,
        work: Workspace,
        *,
        layers: int,
        kv_dtype: torch.dtype,
        tokenizer_size: int,
        revision: dict[str, str],
        weight_bytes: int,
    ) -> None:
        self._model = model
        self._work = work
        self._kv_dtype = kv_dtype
        self._block_shape = torch.Size([layers, work.heads.kv_heads, work.kernels.head_elements(work.heads)])
        self._logits = work.logits[:, :tokenizer_size]  # any further columns are padding, not tokens
        # NumPy views of the batch, because NumPy takes a Python list several times faster than torch does.
        self._batch = {name: tensor.numpy() for name, tensor in vars(work.batch).items()}
        self._forward: Callable[[], None] | None = None
        self._num_blocks = 0
        self.block_bytes = self._block_shape.numel() * kv_dtype.itemsize
        self.weight_bytes = weight_bytes
        self.device = work.logits.device
        self.revision = revision
        """Two runners can exchange KV only if these are equal."""

    def attach(self, memory: memoryview) -> None:
        """Use `memory` as the KV pool. Block i is its i-th run of `block_bytes`, and may hold anything."""
        self._num_blocks = memory.nbytes // self.block_bytes
        count = self._num_blocks * self._block_shape.numel()
        pool = torch.frombuffer(memory, dtype=self._kv_dtype, count=count).view(-1, *self._block_shape)
        self._forward = self._work.kernels.capture(lambda: self._model.forward(self._work, pool))

    def warm_up(self) -> None:
        """Run every kernel once, so that the first request waits for nothing. It overwrites block 0."""
        sequence = Sequence(0, 0, SamplingParams(seed=0), tokens=[0], prompt_len=1, block_table=[0])
        self.run([Chunk(sequence, 0, 1)])

    def run(self, chunks: list[Chunk]) -> list[Token]:
        """Write the chunks' KV, and return one token for each chunk that samples, in order."""
        if self._forward is None:
            raise RuntimeError("the runner has no KV pool: it was never attached, or has been closed")
        if not chunks:
            return []
        self._describe(chunks)
        self._forward()
        sampling = [chunk.sequence for chunk in chunks if chunk.samples]
        return sample(self._work.kernels, self._logits, sampling) if sampling else []

    def close(self) -> None:
        """Stop the kernels' threads and let go of the pool, so that its owner can unmap it."""
        self._forward = None
        self._work.kernels.close()

    def _describe(self, chunks: list[Chunk]) -> None:
        """Fill in the batch. Kernels trust it, so whatever would lead them out of bounds raises here."""
        token_ids: list[int] = []
        positions: list[int] = []
        chunk_of_token: list[int] = []
        chunk_starts, sample_rows = [0], []
        block_size, max_len = self._work.heads.block_size, len(self._work.rotations)
        for index, (sequence, start, stop) in enumerate(chunks):
            blocks = -(-stop // block_size)
            table = sequence.block_table[:blocks]
            if not 0 <= start < stop <= min(len(sequence.tokens), max_len):
                raise ValueError(f"sequence {sequence.id} cannot compute positions {start} to {stop}")
            if len(table) < blocks or min(table) < 0 or max(table) >= self._num_blocks:
                raise ValueError(f"sequence {sequence.id} lacks blocks in the pool for {stop} positions")
            self._batch["block_tables"][index, :blocks] = table
            token_ids += sequence.tokens[start:stop]
            positions += range(start, stop)
            chunk_of_token += [index] * (stop - start)
            chunk_starts.append(len(token_ids))
            if stop == len(sequence.tokens):
                sample_rows.append(len(token_ids) - 1)
        if min(token_ids) < 0 or max(token_ids) >= self._work.logits.shape[1]:
            raise ValueError("a token id is outside the model's vocabulary")
        for name, values in (
            ("token_ids", token_ids),
            ("positions", positions),
            ("chunk_of_token", chunk_of_token),
            ("chunk_starts", chunk_starts),
            ("sample_rows", sample_rows),
            ("num_tokens", [len(token_ids)]),
            ("num_chunks", [len(chunks)]),
            ("num_samples", [len(sample_rows)]),
        ):
            self._batch[name][: len(values)] = values
