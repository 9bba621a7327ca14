"""Where a node's state machines leave what they want done."""

from dataclasses import dataclass, field

from splitserve.core.sequence import Sequence, Token
from splitserve.kv_transfer.effects import TransportCommand
from splitserve.protocol.messages import Emitted, FromNode


@dataclass(slots=True)
class Outbox:
    commands: list[TransportCommand] = field(default_factory=list)
    messages: list[FromNode] = field(default_factory=list)
    tokens: list[Emitted] = field(default_factory=list)

    def emit(self, sequence: Sequence, token: Token, position: int) -> None:
        self.tokens.append(Emitted(sequence.id, position, token, sequence.cached_tokens or 0))
