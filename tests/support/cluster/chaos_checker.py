"""Judges the answers and the idle cluster for `scripts/chaos.py`, and reports what a run found."""

import json
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from splitserve.client.sse import json_events

_MOST_DETAILS = 20

View = dict[str, Any]
"""The body of `GET /cluster`."""


class Answer(NamedTuple):
    token_ids: list[int]
    logprobs: list[float]
    top_logprobs: list[dict[str, float]]
    text: str
    finish_reason: str


class Lost(NamedTuple):
    reason: str


def read_answer(text: str, *, streamed: bool) -> Answer | Lost:
    replies = json_events(text.encode()) if streamed else [json.loads(text)]
    if errors := [reply["error"]["message"] for reply in replies if "error" in reply]:
        return Lost(errors[0])
    choices = [reply["choices"][0] for reply in replies]
    if not choices or not choices[-1]["finish_reason"]:
        return Lost("it ended with no finish reason")
    return Answer(
        [token for choice in choices for token in choice["token_ids"]],
        [value for choice in choices for value in choice["logprobs"]["token_logprobs"]],
        [best for choice in choices for best in choice["logprobs"]["top_logprobs"]],
        "".join(choice["text"] for choice in choices),
        choices[-1]["finish_reason"],
    )


def held_blocks(view: View) -> int:
    return sum(
        node["blocks"]["total"] - node["blocks"]["free"] - node["blocks"]["cached"] for node in view["nodes"]
    )


def is_clean(view: View) -> bool:
    busy = any(node["running"] or node["waiting"] or node["blocks"]["quarantined"] for node in view["nodes"])
    return not (view["requests"] or busy or held_blocks(view))


@dataclass(slots=True)
class Report:
    requests: int = 0
    tokens: int = 0
    lost: int = 0
    changed: int = 0
    leaked: int = 0
    """The most blocks that an idle cluster held."""
    audits: int = 0
    faults: Counter[str] = field(default_factory=Counter)
    hits: Counter[str] = field(default_factory=Counter)
    """Faults, by role, whose node's last heartbeat listed sequences."""
    counters: dict[str, int] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return not self.problems

    def judge(self, index: int, answer: Answer | Lost, reference: Answer) -> None:
        self.requests += 1
        if isinstance(answer, Lost):
            self.lost += 1
            self.problems.append(f"request {index} was lost: {answer.reason}")
            return
        self.tokens += len(answer.token_ids)
        if fields := [name for name in Answer._fields if getattr(answer, name) != getattr(reference, name)]:
            self.changed += 1
            self.problems.append(f"request {index} changed in {', '.join(fields)}")

    def audit(self, view: View) -> None:
        """Call it when no client waits and no fault is at work."""
        self.audits += 1
        self.leaked = max(self.leaked, held_blocks(view))
        if not is_clean(view):
            self.problems.append(
                f"the idle cluster was not clean: {view['requests']} requests, {view['nodes']}"
            )

    def __str__(self) -> str:
        rows = {
            "requests": f"{self.requests} ({self.tokens} tokens)",
            "lost": self.lost,
            "changed": self.changed,
            "blocks leaked": f"{self.leaked} ({self.audits} audits of the idle cluster)",
            "faults": _itemise(self.faults),
            "on live work": _itemise(self.hits),
            **self.counters,
        }
        lines = [f"{name.replace('_', ' '):18}{value}" for name, value in rows.items()]
        return "\n".join([*lines, *self.problems[:_MOST_DETAILS], "PASSED" if self.passed else "FAILED"])


def _itemise(counts: Counter[str]) -> str:
    items = ", ".join(f"{name} {count}" for name, count in sorted(counts.items()))
    return f"{counts.total()} ({items})" if items else "0"
