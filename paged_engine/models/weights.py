"""Reads a checkpoint's tensors in the form that the kernels want."""

import torch
from safetensors import safe_open
from torch import Tensor

from paged_engine.weight_files import StoredTensor
from paged_kernels.interface import Kernels, Matrix


class Weights:
    def __init__(self, tensors: dict[str, StoredTensor], dtype: torch.dtype, kernels: Kernels) -> None:
        self._tensors = tensors
        self._dtype = dtype
        self._kernels = kernels

    def vector(self, name: str) -> Tensor:
        return self._read(f"{name}.weight").to(torch.float32, copy=True)

    def matrix(self, *names: str, gated: bool = False) -> Matrix:
        """Stack linear layers that read the same input, so that one product computes them all."""
        parts = [self._read(f"{name}.weight").to(self._dtype) for name in names]
        biases = [self._read(f"{name}.bias") for name in names if f"{name}.bias" in self._tensors]
        weight = torch.cat(parts) if len(parts) > 1 else parts[0]
        return self._kernels.pack(weight, torch.cat(biases) if biases else None, gated=gated)

    def _read(self, name: str) -> Tensor:
        # Opened for each tensor, so that the pages of the file are let go as loading proceeds.
        with safe_open(self._tensors[name].file, framework="pt") as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor
