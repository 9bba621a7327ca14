"""Where a node's state machines leave what they want done."""

from dataclasses import dataclass, field

from splitserve.core.sequence import Emitted
from splitserve.kv_transfer.effects import TransportCommand
from splitserve.protocol.messages import FromNode


@dataclass(slots=True)
class Outbox:
    commands: list[TransportCommand] = field(default_factory=list)
    messages: list[FromNode] = field(default_factory=list)
    tokens: list[Emitted] = field(default_factory=list)
