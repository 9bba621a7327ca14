"""The boundary between the API and the rest of the coordinator. Only token ids cross it."""

from typing import Any, Literal, Protocol

from splitserve.coordinator.requests.terms import Terms
from splitserve.core.sampling_params import SamplingParams
from splitserve.core.sequence import Token


class ServingError(Exception):
    """A request that was valid but could not be served."""


class OverloadedError(ServingError):
    """The request would miss its limits, or the queue is full: HTTP 429."""

    def __init__(self, message: str, retry_after_s: int = 1, *, worth_retrying: bool = True) -> None:
        super().__init__(message)
        self.worth_retrying = worth_retrying
        self.retry_after_s = retry_after_s


class UnavailableError(ServingError):
    """No node can take the request: HTTP 503."""


class TooLongError(ServingError):
    """The prompt does not fit the revision that the request asks for: HTTP 400."""


class UnknownNodeError(LookupError):
    """No member has that id: HTTP 404."""


class LastNodeError(Exception):
    """Nothing would be served without that node, or with those weights: HTTP 409."""


class Generation(Protocol):
    """One admitted sequence."""

    @property
    def cached_tokens(self) -> int:
        """Prompt tokens that a prefix cache supplied. Known from the first token on."""

    @property
    def revision(self) -> str:
        """The id to put in the `Terms` of the same request's other prompts."""

    async def read(self) -> list[Token]:
        """Wait for the tokens that have come since the last call: at least one.

        The last of the sequence has a finish reason. Raises `ServingError` if the sequence failed.
        """

    def close(self, *, finished: bool = False) -> None:
        """Stop the work if it is still going, and forget the sequence. Safe to repeat.

        `finished` says that the answer is whole, as after a stop string.
        """


class Backend(Protocol):
    """Any of its calls raises `UnavailableError` if the coordinator is another process, and stays away."""

    @property
    def ready(self) -> bool:
        """Whether any node is ready to serve."""

    @property
    def max_model_len(self) -> int:
        """Most tokens of prompt plus output: the model's limit, or that of the pools if it is less.

        A revision with smaller pools gets only prompts that fit it, and lowers their `max_tokens` further.
        """

    async def submit(self, prompt: list[int], params: SamplingParams, terms: Terms) -> list[Generation]:
        """Admit `n` choices or raise `ServingError`. `params` is complete, except perhaps for its seed."""

    async def score(self, prompt: list[int], params: SamplingParams, terms: Terms) -> Generation:
        """Likewise, a sequence whose tokens are the prompt's from the second on, with `prompt_logprobs`."""

    async def reset_prefix_cache(self) -> None:
        """No request admitted after this reuses a block that was cached before it."""

    async def describe(self) -> dict[str, Any]:
        """The body of `GET /cluster`."""

    async def metrics(self, model_name: str) -> bytes:
        """The body of `GET /metrics`."""

    async def drain(self, node_id: str, *, force: bool) -> int:
        """Start draining a node, and return its pid. Raises `UnknownNodeError` or `LastNodeError`."""

    async def set_role(self, node_id: str, role: Literal["prefill", "decode", "mixed", "auto"]) -> None:
        """A role given by hand stays until "auto" frees the node. Raises `UnknownNodeError`."""

    async def set_weights(self, by_name: dict[str, float]) -> None:
        """Split new requests between revisions; with no weights, by their nodes. Raises `LastNodeError`."""
