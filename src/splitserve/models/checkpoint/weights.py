"""Reads one rank's share of a checkpoint, in the form that the kernels want."""

from functools import partial
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from splitserve.core.sharding import Shard
from splitserve.kernels.formats.base import WeightFormat
from splitserve.kernels.interface import Kernels
from splitserve.kernels.operands import Matrix
from splitserve.models.checkpoint.dummy_weights import DummyWeights
from splitserve.models.checkpoint.packed_weights import Packers
from splitserve.models.checkpoint.weight_files import StoredTensor
from splitserve.models.description import ModelDescription
from splitserve.models.layers.linear import Linear, Parameter
from splitserve.models.layers.rope import RopeConfig
from splitserve.models.layers.rope_table import rotation_table


class ShardReader:
    """Gives a rank's share of a tensor by name, on its device."""

    def __init__(
        self,
        model: ModelDescription,
        weight_format: type[WeightFormat],
        shard: Shard,
        stored: dict[str, StoredTensor],
        device: torch.device,
        *,
        dummy: bool,
    ) -> None:
        self._format = weight_format
        self._shard = shard
        self._stored = stored
        self._dummy = DummyWeights(stored, device) if dummy else None
        self._linears = [weight for weight in model.weights(shard) if isinstance(weight, Linear)]
        self.device = device
        self.slices = {
            name: (spec.shard_axis, ranges)
            for linear in self._linears
            for name, spec in linear.tensors(weight_format).items()
            if (ranges := spec.shard_ranges(shard))
        }
        """The axis and the ranges to keep, of each tensor that is not kept whole."""

    def read(self, name: str) -> Tensor:
        axis, ranges = self.slices.get(name, (0, None))
        if self._dummy:
            return _take(self._dummy(name), axis, ranges) if ranges else self._dummy(name)
        stored = self._stored[name]
        # Opened for each tensor, so that the pages of the file are let go as loading proceeds.
        with safe_open(stored.file, framework="pt") as file:
            if ranges:
                tensor = _take(file.get_slice(stored.name), 1 - axis if stored.transposed else axis, ranges)
            else:
                tensor = file.get_tensor(stored.name)
            tensor = tensor.to(self.device)
        return tensor.T.contiguous() if stored.transposed else tensor

    def packers(self, kernels: Kernels, dtype: torch.dtype) -> Packers:
        return {linear.name: partial(self._pack, linear, kernels, dtype) for linear in self._linears}

    def _pack(self, linear: Linear, kernels: Kernels, dtype: torch.dtype) -> Matrix:
        def stacked(suffix: str) -> Tensor:
            parts = [self.read(f"{module}.{suffix}") for module, _ in linear.modules]
            return torch.cat(parts) if len(parts) > 1 else parts[0]

        bias = stacked("bias") if linear.adds_bias(self._shard) else None
        return kernels.pack(self._format.from_stored(stacked, dtype), bias, gated=linear.gated)


class LoadedWeights:
    """See `layers.part.Weights`."""

    def __init__(self, reader: ShardReader, matrices: dict[str, Matrix], max_model_len: int) -> None:
        self._reader = reader
        self._matrices = matrices
        self._max_model_len = max_model_len
        self._rotations: dict[tuple[RopeConfig, int], Tensor] = {}
        self.matrix_bytes = sum(matrix.data.nbytes for matrix in matrices.values())

    def floats(self, parameter: Parameter) -> Tensor:
        return self._reader.read(parameter.name).to(torch.float32, copy=True)

    def matrix(self, linear: Linear) -> Matrix:
        return self._matrices[linear.name]

    def rotations(self, rope: RopeConfig, head_dim: int) -> Tensor:
        if (rope, head_dim) not in self._rotations:
            table = rotation_table(rope, head_dim, self._max_model_len)
            self._rotations[rope, head_dim] = torch.from_numpy(table).to(self._reader.device)
        return self._rotations[rope, head_dim]


def _take(whole: Any, axis: int, ranges: list[range]) -> Tensor:
    """`whole` is a tensor, or one in a file that is read only where it is sliced."""
    before = (slice(None),) * axis
    return torch.cat([whole[(*before, slice(each.start, each.stop))] for each in ranges], axis)
