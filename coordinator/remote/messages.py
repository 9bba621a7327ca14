"""What an API process and the coordinator say to each other.

The API process numbers its calls and its *streams*, one for each sequence. The numbers hold across
connections, but the coordinator forgets everything of a connection that has ended.
"""

from dataclasses import dataclass
from typing import Literal

from pydantic import NonNegativeInt

from splitserve.coordinator.requests.resumption import Resumption
from splitserve.coordinator.requests.terms import Terms
from splitserve.core.sampling_params import SamplingParams
from splitserve.core.sequence import Token
from splitserve.protocol.messages import Share, Unshare

# From an API process.


@dataclass(frozen=True, slots=True)
class Hello:
    nodes: NonNegativeInt
    """How many were ready when it last heard. A new coordinator gives them a moment to come back."""


@dataclass(frozen=True, slots=True)
class Submit:
    """Answered by `Admitted` or `Failed`. Choice i is the stream `call + i`."""

    call: int
    prompt: list[NonNegativeInt]
    params: SamplingParams
    terms: Terms
    scoring: bool
    shared: int | None = None
    """On the wire, the key of the `Share` that has the large fields of `params`."""


@dataclass(frozen=True, slots=True)
class Resume:
    """Never refused. Choice i is the stream `call + i`, as it was."""

    call: int
    request: Resumption


@dataclass(frozen=True, slots=True)
class Cancel:
    stream: int
    finished: bool


@dataclass(frozen=True, slots=True)
class Describe:
    call: int


@dataclass(frozen=True, slots=True)
class Scrape:
    call: int
    model_name: str


@dataclass(frozen=True, slots=True)
class ResetCache:
    call: int


@dataclass(frozen=True, slots=True)
class DrainNode:
    call: int
    node_id: str
    force: bool


@dataclass(frozen=True, slots=True)
class SetRole:
    call: int
    node_id: str
    role: Literal["prefill", "decode", "mixed", "auto"]


@dataclass(frozen=True, slots=True)
class SetWeights:
    call: int
    by_name: dict[str, float]


# From the coordinator.


@dataclass(frozen=True, slots=True)
class State:
    """The answer to `Hello`, and sent again whenever it changes."""

    ready: bool
    max_model_len: int
    nodes: int


@dataclass(frozen=True, slots=True)
class Admitted:
    call: int
    seed: int | None
    revision: str
    room: int | None


@dataclass(frozen=True, slots=True)
class Reassigned:
    """The sequence has gone to another revision before its first token."""

    stream: int
    revision: str


@dataclass(frozen=True, slots=True)
class Answer:
    """A piece of an operation's result, as msgpack. Tokens pass between the pieces of a long one."""

    call: int
    piece: bytes
    last: bool


@dataclass(frozen=True, slots=True)
class Failed:
    call: int
    kind: Literal["overloaded", "unavailable", "too_long", "unknown_node", "last_node", "other"]
    message: str
    retry_after_s: int = 1
    worth_retrying: bool = True


@dataclass(frozen=True, slots=True)
class Tokens:
    """What one turn of the coordinator has for this process."""

    rows: list[tuple[int, Token, int]]
    """Each is a stream, its next token, and its cached tokens."""


@dataclass(frozen=True, slots=True)
class Broken:
    """The sequence of this stream has failed."""

    stream: int
    reason: str


Operation = Describe | Scrape | ResetCache | DrainNode | SetRole | SetWeights
FromApi = Hello | Share | Unshare | Submit | Resume | Cancel | Operation
ToApi = State | Admitted | Reassigned | Answer | Failed | Tokens | Broken
