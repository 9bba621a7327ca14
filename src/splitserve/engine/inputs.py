"""Describes a step's chunks in the persistent `Batch` that the kernels read."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from splitserve.core.sequence import Sequence
from splitserve.core.step import Chunk
from splitserve.kernels.interface import Batch, StepShape
from splitserve.kernels.staging import Upload

_ALIGNMENT = 4
"""In words. Triton compiles a kernel again for a pointer that is not a multiple of 16 bytes."""

Table = tuple[list[int], NDArray[np.int32]]
"""A block table that has been checked: a copy of the list, and the same as an array."""


class Step(NamedTuple):
    """A batch's contents, checked, in values that can be sent to another rank."""

    shape: StepShape
    fields: dict[str, list[int]]
    tables: list[bytes]
    """Each chunk's blocks, as int32."""


class StepInputs:
    """Kernels trust the batch, so whatever would lead them out of bounds raises here.

    All fields but the block tables lie in one run of words. If `staged`, a step is a single copy to the
    device: that run, and then the live corner of the block tables, which the device spreads into place.
    """

    def __init__(
        self, limits: StepShape, block_size: int, vocabulary: int, device: torch.device, *, staged: bool
    ) -> None:
        self.limits = limits
        self._block_size = block_size
        self._vocabulary = vocabulary
        self._num_blocks = 0
        self._tables: dict[int, Table] = {}

        lengths = dict.fromkeys(("num_tokens", "num_chunks", "num_samples"), 1)
        lengths |= dict.fromkeys(("token_ids", "positions", "chunk_of_token"), limits.tokens)
        lengths |= dict.fromkeys(("sample_rows", "unread_rows", "unread_picks"), limits.chunks)
        lengths["chunk_starts"] = limits.chunks + 1
        self._spans: dict[str, slice] = {}
        self._words = 0
        for name, length in lengths.items():
            self._spans[name] = slice(self._words, self._words + length)
            self._words += length + -length % _ALIGNMENT

        most_blocks = -(-limits.longest_context // block_size)
        tables = torch.zeros(limits.chunks, most_blocks, dtype=torch.int32, device=device)
        self._upload = Upload(self._words + tables.numel(), device) if staged else None
        words = self._upload.target if self._upload else torch.zeros(self._words, dtype=torch.int32)
        # NumPy takes a Python list several times faster than torch does.
        self._in_place = None if staged else (words.numpy(), tables.numpy())
        fields = {name: words[span] for name, span in self._spans.items()}
        self._unread_rows, self._unread_picks = fields.pop("unread_rows"), fields.pop("unread_picks")
        self._num_unread = 0
        self.batch = Batch(block_tables=tables, **fields)

    def use_pool(self, num_blocks: int) -> None:
        self._num_blocks = num_blocks
        self._tables = {}

    def write(self, chunks: list[Chunk], picked: Mapping[Sequence, int]) -> StepShape:
        """`picked` gives each sequence's row in the last sampling. Call `feed` next, if `awaits_picks`."""
        step = self.describe(chunks, picked)
        self.load(step)
        return step.shape

    def describe(self, chunks: list[Chunk], picked: Mapping[Sequence, int]) -> Step:
        token_ids: list[int] = []
        positions: list[int] = []
        chunk_of_token: list[int] = []
        chunk_starts, sample_rows, unread_rows, unread_picks = [0], [], [], []
        longest_chunk = longest_context = 0
        for index, (sequence, start, stop) in enumerate(chunks):
            known = len(sequence.tokens)
            unread = start == known == stop - 1 and sequence in picked
            if not 0 <= start < stop <= min(known + unread, self.limits.longest_context):
                raise ValueError(f"sequence {sequence.id} cannot compute positions {start} to {stop}")
            if unread:
                unread_rows.append(len(token_ids))
                unread_picks.append(picked[sequence])
            token_ids += [0] if unread else sequence.tokens[start:stop]
            positions += range(start, stop)
            chunk_of_token += [index] * (stop - start)
            chunk_starts.append(len(token_ids))
            if sequence.scored is not None:
                sample_rows += [len(token_ids) - stop + position for position in chunks[index].scores]
            elif stop >= known:
                sample_rows.append(len(token_ids) - 1)
            longest_chunk, longest_context = max(longest_chunk, stop - start), max(longest_context, stop)
        if len(token_ids) > self.limits.tokens or max(len(chunks), len(sample_rows)) > self.limits.chunks:
            raise ValueError(f"a step of {len(token_ids)} tokens in {len(chunks)} chunks is too large")
        if token_ids and (min(token_ids) < 0 or max(token_ids) >= self._vocabulary):
            raise ValueError("a token id is outside the model's vocabulary")
        fields = {
            "token_ids": token_ids,
            "positions": positions,
            "chunk_of_token": chunk_of_token,
            "chunk_starts": chunk_starts,
            "sample_rows": sample_rows,
            "num_tokens": [len(token_ids)],
            "num_chunks": [len(chunks)],
            "num_samples": [len(sample_rows)],
        }
        if unread_rows:
            fields |= {"unread_rows": unread_rows, "unread_picks": unread_picks}
        shape = StepShape(len(token_ids), len(chunks), len(sample_rows), longest_chunk, longest_context)
        return Step(shape, fields, self._live_tables(chunks))

    def load(self, step: Step) -> None:
        self._send(step.fields, step.tables, -(-step.shape.longest_context // self._block_size))
        self._num_unread = len(step.fields.get("unread_rows", ()))

    @property
    def awaits_picks(self) -> bool:
        return self._num_unread > 0

    def feed(self, picks: Tensor) -> None:
        """Fill in, on the device, the tokens that the host has not yet read."""
        rows, sources = self._unread_rows[: self._num_unread], self._unread_picks[: self._num_unread]
        self.batch.token_ids.index_put_((rows,), picks.index_select(0, sources))

    def _live_tables(self, chunks: list[Chunk]) -> list[bytes]:
        """Few tables change between steps, and comparing a list costs far less than converting it."""
        live, tables = [], {}
        for sequence, _, stop in chunks:
            blocks, needed = sequence.block_table, -(-stop // self._block_size)
            table = self._tables.get(id(blocks))
            if table is None or table[0] != blocks:
                usable = blocks and min(blocks) >= 0 and max(blocks) < self._num_blocks
                table = (blocks.copy(), np.array(blocks if usable else (), np.int32))
            if len(table[1]) < needed:
                raise ValueError(f"sequence {sequence.id} lacks blocks in the pool for {stop} positions")
            tables[id(blocks)] = table
            live.append(table[1][:needed].tobytes())
        self._tables = tables
        return live

    def _send(self, fields: dict[str, list[int]], live: list[bytes], width: int) -> None:
        corner = slice(self._words, self._words + len(live) * width)
        if self._upload:
            words = self._upload.open()
            tables = words[corner].reshape(len(live), width)
        elif self._in_place:
            words, tables = self._in_place
        for name, values in fields.items():
            words[self._spans[name]][: len(values)] = values
        for row, table in enumerate(live):
            tables[row, : len(table) // 4] = np.frombuffer(table, np.int32)
        if self._upload:
            self._upload.send(corner.stop)
            self.batch.block_tables[: len(live), :width] = self._upload.target[corner].view(len(live), width)
