"""The parts of an assistant's turn, as they are found in its text."""

from dataclasses import dataclass


@dataclass(slots=True)
class Content:
    text: str


@dataclass(slots=True)
class Reasoning:
    text: str


@dataclass(slots=True)
class CallStart:
    index: int
    """Calls count from 0. One's arguments all come before the next one starts."""
    id: str
    name: str


@dataclass(slots=True)
class CallArguments:
    index: int
    text: str
    """The next part of the arguments' JSON."""


Piece = Content | Reasoning | CallStart | CallArguments
"""No piece has empty text."""
