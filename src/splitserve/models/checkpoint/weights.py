"""Reads a checkpoint's tensors in the form that the kernels want."""

from collections.abc import Callable, Container, Mapping
from functools import partial
from typing import Any, Protocol

import torch
from safetensors import safe_open
from torch import Tensor

from splitserve.kernels.interface import Kernels, Matrix
from splitserve.kernels.quantization import quantize
from splitserve.models.checkpoint.packed_weights import Packers
from splitserve.models.checkpoint.weight_files import StoredTensor
from splitserve.models.cuts import Cut

Read = Callable[[str], Tensor]
"""Gives a checkpoint's tensor by name, on the kernels' device."""


class Weights(Protocol):
    """What a model is built from. It is built twice: once to learn which matrices it wants."""

    def floats(self, name: str) -> Tensor:
        """A float32 copy of one tensor."""

    def matrix(self, *names: str, gated: bool = False) -> Matrix:
        """Stack linear layers that read the same input, so that one product computes them all."""


class Survey:
    """Weights that are empty, and that note in `packers` how to make each matrix that is asked for."""

    def __init__(
        self, present: Container[str], read: Read, dtype: torch.dtype, quantized: bool, kernels: Kernels
    ) -> None:
        self._present = present
        self._read = read
        self._dtype = dtype
        self._quantized = quantized
        self._kernels = kernels
        self.packers: Packers = {}

    def floats(self, name: str) -> Tensor:
        return torch.empty(0)

    def matrix(self, *names: str, gated: bool = False) -> Matrix:
        self.packers[_matrix_name(names, gated)] = partial(self._pack, names, gated)
        return Matrix(torch.empty(0), None, 0, 0, gated)

    def _pack(self, names: tuple[str, ...], gated: bool) -> Matrix:
        parts = [self._read(f"{name}.weight").to(self._dtype) for name in names]
        biases = [self._read(f"{name}.bias") for name in names if f"{name}.bias" in self._present]
        weight = torch.cat(parts) if len(parts) > 1 else parts[0]
        bias = torch.cat(biases) if biases else None
        return self._kernels.pack(quantize(weight) if self._quantized else weight, bias, gated=gated)


class LoadedWeights:
    """The results of a `Survey`'s packers, and the checkpoint's other tensors."""

    def __init__(self, read: Read, matrices: dict[str, Matrix]) -> None:
        self._read = read
        self._matrices = matrices
        self.matrix_bytes = sum(matrix.data.nbytes for matrix in matrices.values())

    def floats(self, name: str) -> Tensor:
        return self._read(name).to(torch.float32, copy=True)

    def matrix(self, *names: str, gated: bool = False) -> Matrix:
        return self._matrices[_matrix_name(names, gated)]


def _matrix_name(names: tuple[str, ...], gated: bool) -> str:
    return (" gating " if gated else " on ").join(names)


def read_stored(
    tensors: dict[str, StoredTensor], cuts: Mapping[str, Cut | None], device: torch.device, name: str
) -> Tensor:
    # Opened for each tensor, so that the pages of the file are let go as loading proceeds.
    stored, cut = tensors[name], cuts.get(name)
    with safe_open(stored.file, framework="pt") as file:
        if cut is None:
            tensor: Tensor = file.get_tensor(stored.name).to(device)
        else:
            cut = cut._replace(dim=1 - cut.dim) if stored.transposed else cut
            tensor = take(file.get_slice(stored.name), cut).to(device)
    return tensor.T.contiguous() if stored.transposed else tensor


def take(whole: Any, cut: Cut | None) -> Any:
    """`whole` is a tensor, or one in a file that is read only where it is sliced."""
    if cut is None:
        return whole
    before = (slice(None),) * cut.dim
    return torch.cat([whole[(*before, slice(run.start, run.stop))] for run in cut.runs], cut.dim)
