"""Whether a model's weights fit where they are going. It imports no torch, so that it fails fast."""

from pathlib import Path

from splitserve.errors import SetupError
from splitserve.kernels.formats import weight_format
from splitserve.models.config import ModelConfig
from splitserve.options import EngineOptions

GPU_DRIVERS = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")  # NVIDIA, WSL, AMD


def may_use_gpu(options: EngineOptions) -> bool:
    if options.device != "auto":
        return options.device != "cpu"
    return options.kernels != "cpu" and any(Path(driver).exists() for driver in GPU_DRIVERS)


def weight_bytes(config: ModelConfig, options: EngineOptions, dtype: str) -> float:
    return config.describe().count_parameters() * weight_format(options.quantization).bytes_per_weight(dtype)


def check_room(
    config: ModelConfig,
    options: EngineOptions,
    dtype: str,
    free: int,
    memory: str,
    draft_bytes: float = 0,
    cards: int = 1,
) -> None:
    """`memory` names the place that has `free` bytes. The weights are divided between `cards` of them."""
    needed = weight_bytes(config, options, dtype) / cards + draft_bytes
    if needed > free:
        whose = f"{options.model} and its draft model" if draft_bytes else options.model
        narrower = ", pass --dtype bfloat16" if dtype == "float32" else ", pass --quantization int8"
        narrower = "" if options.quantization else narrower
        narrower += ", raise --tensor-parallel-size" if "cuda" in memory else ""
        raise SetupError(
            f"The weights of {whose} need {needed / 2**30:.2f} GiB of {memory}, and "
            f"{free / 2**30:.2f} GiB is free. Free some memory{narrower} or choose a smaller model."
        )
