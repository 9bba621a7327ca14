"""Where a node's state machines leave what they want done."""

from dataclasses import dataclass, field

from kv_transfer.protocol.effects import TransportCommand
from kv_transfer.protocol.messages import Emitted, FromNode
from paged_engine.core.sequence import Sequence, Token


@dataclass(slots=True)
class Outbox:
    commands: list[TransportCommand] = field(default_factory=list)
    messages: list[FromNode] = field(default_factory=list)
    tokens: list[Emitted] = field(default_factory=list)

    def emit(self, sequence: Sequence, token: Token, position: int) -> None:
        self.tokens.append(Emitted(sequence.id, position, token, sequence.cached_tokens or 0))
