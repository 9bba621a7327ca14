"""A request as the coordinator holds it, across any number of attempts."""

from dataclasses import dataclass

from coordinator.registry import Member
from kv_transfer.protocol.messages import SequenceSpec
from paged_engine.core.sampling_params import SamplingParams


@dataclass(slots=True, eq=False)
class Request:
    admission: int
    params: SamplingParams
    tokens: list[int]
    """The prompt, then every token that has gone to the client."""
    prompt_len: int
    max_len: int
    crashes: int = 0
    """Nodes that were lost while they held it, since its last token."""
    recompute_on: Member | None = None
    """The receiver of its failed transfer."""
    unservable_since: float | None = None

    def spec(self) -> SequenceSpec:
        return SequenceSpec(self.admission, self.params, list(self.tokens), self.prompt_len)
