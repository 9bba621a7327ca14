"""What `LLM` returns. Names and shapes follow vLLM's."""

from dataclasses import dataclass
from typing import Literal


@dataclass
class Logprob:
    logprob: float
    """Under the unfiltered model."""
    rank: int | None
    """1 for the likeliest token. None for a sampled token that is not among the likeliest reported."""
    decoded_token: str


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    """Every generated token, the one that ended the answer included."""
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    """For each position, by token id: the sampled token, then the likeliest. None unless asked for."""
    finish_reason: Literal["stop", "length"]
    stop_reason: str | int | None
    """The stop string or stop id that ended the answer. None for the model's own end-of-sequence ids."""


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    """For a chat, the rendered template. None if the prompt was given as token ids."""
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int
    """Prompt tokens that the prefix cache supplied."""
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None
    """As a completion's `logprobs`, for each token of the prompt. The first has None."""
