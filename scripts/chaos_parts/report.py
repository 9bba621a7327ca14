"""What a run found."""

from collections import Counter
from dataclasses import dataclass, field

from chaos_parts.fleet import View
from chaos_parts.workload import Answer, Lost

_MOST_DETAILS = 20


def held_blocks(view: View) -> int:
    return sum(
        node["blocks"]["total"] - node["blocks"]["free"] - node["blocks"]["cached"] for node in view["nodes"]
    )


def is_clean(view: View) -> bool:
    sequences = sum(node["running"] + node["waiting"] for node in view["nodes"])
    return not (view["requests"] or sequences or held_blocks(view))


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
