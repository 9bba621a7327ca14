"""What an API process keeps of a request, which is all that another coordinator needs to continue it."""

from dataclasses import dataclass, field, replace

from splitserve.api.coordinator_client.token_stream import TokenStream
from splitserve.coordinator.requests.resumption import Progress, Resumption
from splitserve.coordinator.rpc.messages import Resume, Submit
from splitserve.core.sequence import Token


@dataclass(slots=True, eq=False)
class JournalEntry:
    """One sequence."""

    submission: Submit
    """As it was admitted, with its seed."""
    choice: int
    stream: TokenStream
    arrived_at: float
    output: list[int] = field(default_factory=list)
    first_token_at: float = 0.0
    last_token_at: float = 0.0
    losses: int = 0
    """Connections that ended while the coordinator held it, since its last token."""

    def put(self, token: Token, cached_tokens: int, now: float) -> None:
        if not self.output:
            self.first_token_at = now
        self.output.append(token.id)
        self.last_token_at, self.losses = now, 0
        self.stream.put(token, cached_tokens)

    def progress(self, now: float) -> Progress:
        if not self.output:
            return Progress(self.choice, [])
        return Progress(
            self.choice, self.output, self.first_token_at - self.arrived_at, now - self.last_token_at
        )


def resumptions(entries: list[JournalEntry], now: float) -> list[Resume]:
    """One for each prompt, however many of its choices are unfinished."""
    by_call: dict[int, list[JournalEntry]] = {}
    for entry in entries:
        by_call.setdefault(entry.submission.call, []).append(entry)
    messages = []
    for call, choices in by_call.items():
        first = choices[0].submission
        terms = replace(first.terms, waited_s=now - choices[0].arrived_at)
        progress = [choice.progress(now) for choice in choices]
        revision = choices[0].stream.revision
        request = Resumption(first.prompt, first.params, terms, revision, first.scoring, progress)
        messages.append(Resume(call, request))
    return messages
