"""A request that an earlier coordinator admitted, as its API process remembers it."""

from dataclasses import dataclass

from pydantic import NonNegativeInt

from splitserve.coordinator.requests.terms import Terms
from splitserve.core.sampling_params import SamplingParams


@dataclass(frozen=True, slots=True)
class Progress:
    """Of one unfinished sequence."""

    choice: NonNegativeInt
    output: list[NonNegativeInt]
    """Every token that the API has been given."""
    ttft_s: float = 0.0
    silent_s: float = 0.0
    """Since the last of them."""


@dataclass(frozen=True, slots=True)
class Resumption:
    prompt: list[NonNegativeInt]
    params: SamplingParams
    """With the seed that it was given."""
    terms: Terms
    """Its `waited_s` is the request's whole age, which keeps its place in the order."""
    revision: str
    """Its id."""
    scoring: bool
    sequences: list[Progress]
    shared: int | None = None
    """As in `Submit`."""
