"""Weight formats, by name. Importing them does not import torch, so that checks and plans start fast."""

from splitserve.kernels.formats.base import WeightFormat
from splitserve.kernels.formats.int8 import Int8
from splitserve.kernels.formats.unquantized import Unquantized

FORMATS: dict[str, type[WeightFormat]] = {each.name: each for each in (Unquantized, Int8)}


def weight_format(quantization: str | None) -> type[WeightFormat]:
    """The one that `--quantization` names."""
    return FORMATS[quantization or Unquantized.name]
