"""A disaggregated LLM server. The names here are the whole of its public Python interface.

They load on first use, so that the command starts without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from paged_engine.core.errors import SetupError
    from paged_engine.core.sampling_params import SamplingParams, StructuredOutputsParams
    from splitserve.llm import LLM
    from splitserve.outputs import CompletionOutput, Logprob, RequestOutput
    from splitserve.tuning.benchmark import bench
    from splitserve.tuning.comparison import compare
    from splitserve.tuning.hardware.profile import profile
    from splitserve.tuning.planning.plan import plan
    from splitserve.tuning.simulation.simulate import simulate

    __version__: str

__all__ = [
    "LLM",
    "CompletionOutput",
    "Logprob",
    "RequestOutput",
    "SamplingParams",
    "SetupError",
    "StructuredOutputsParams",
    "__version__",
    "bench",
    "compare",
    "plan",
    "profile",
    "simulate",
]

_HOMES = {
    "LLM": "splitserve.llm",
    "CompletionOutput": "splitserve.outputs",
    "Logprob": "splitserve.outputs",
    "RequestOutput": "splitserve.outputs",
    "SamplingParams": "paged_engine.core.sampling_params",
    "SetupError": "paged_engine.core.errors",
    "StructuredOutputsParams": "paged_engine.core.sampling_params",
    "bench": "splitserve.tuning.benchmark",
    "plan": "splitserve.tuning.planning.plan",
    "profile": "splitserve.tuning.hardware.profile",
    "simulate": "splitserve.tuning.simulation.simulate",
    "compare": "splitserve.tuning.comparison",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("coordinator.api.version").installed_version()
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
