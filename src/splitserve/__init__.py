"""A disaggregated LLM server. The names here are the whole of its public Python interface.

They load on first use, so that the command starts without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

_HOMES = {
    "LLM": "splitserve.llm",
    "CompletionOutput": "splitserve.outputs",
    "Logprob": "splitserve.outputs",
    "RequestOutput": "splitserve.outputs",
    "SamplingParams": "splitserve.core.sampling_params",
    "SetupError": "splitserve.errors",
    "StructuredOutputsParams": "splitserve.core.sampling_params",
    "bench": "splitserve.benchmark.run",
    "plan": "splitserve.planning.plan",
    "profile": "splitserve.hardware.profile",
    "simulate": "splitserve.simulation.simulate",
    "compare": "splitserve.benchmark.comparison",
}

if TYPE_CHECKING:
    from splitserve.benchmark.comparison import compare as compare
    from splitserve.benchmark.run import bench as bench
    from splitserve.core.sampling_params import SamplingParams as SamplingParams
    from splitserve.core.sampling_params import StructuredOutputsParams as StructuredOutputsParams
    from splitserve.errors import SetupError as SetupError
    from splitserve.hardware.profile import profile as profile
    from splitserve.llm import LLM as LLM
    from splitserve.outputs import CompletionOutput as CompletionOutput
    from splitserve.outputs import Logprob as Logprob
    from splitserve.outputs import RequestOutput as RequestOutput
    from splitserve.planning.plan import plan as plan
    from splitserve.simulation.simulate import simulate as simulate

    __version__: str
else:
    __all__ = [*_HOMES, "__version__"]


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("splitserve.version").installed_version()
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*_HOMES, "__version__"])
