"""A request as the coordinator holds it, across any number of attempts."""

from dataclasses import dataclass, field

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
    choice: int = 0
    choices: list["Request"] = field(default_factory=list)
    """If there are any, this is their stem, which no client reads."""
    scored: int | None = None
    """If set, it reports its prompt's tokens, and this is the index of the next."""
    crashes: int = 0
    """Nodes that were lost while they held it, since its last token."""
    recompute_on: Member | None = None
    """The receiver of its failed transfer."""
    unservable_since: float | None = None

    @property
    def next_position(self) -> int:
        return len(self.tokens) - self.prompt_len if self.scored is None else self.scored - 1

    def spec(self) -> SequenceSpec:
        kind = self.choice, bool(self.choices), self.scored
        return SequenceSpec(self.admission, self.params, list(self.tokens), self.prompt_len, *kind)
