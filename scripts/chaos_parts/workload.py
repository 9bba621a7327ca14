"""The requests, and their answers in a form that compares bit for bit."""

import random
from typing import Any

import aiohttp

from tests.support.cluster.chaos_checker import Answer, Lost, read_answer

_PREFIXES, _LONGEST_PREFIX, _LONGEST_SUFFIX = 8, 96, 160
LONGEST_PROMPT = _LONGEST_PREFIX + _LONGEST_SUFFIX

Body = dict[str, Any]


def draw_requests(count: int, max_tokens: int, draw: random.Random) -> list[Body]:
    def ids(most: int) -> list[int]:
        return draw.choices(range(3, 256), k=draw.randint(1, most))

    prefixes = [[], *(ids(_LONGEST_PREFIX) for _ in range(_PREFIXES))]
    filters = [{}, {"top_p": 0.9}, {"top_k": 40}, {"min_p": 0.02}]
    penalties = [{}, {"frequency_penalty": 0.5}, {"presence_penalty": 0.5}, {"repetition_penalty": 1.2}]
    return [
        {
            "prompt": draw.choice(prefixes) + ids(_LONGEST_SUFFIX),
            "max_tokens": draw.randint(1, max_tokens),
            "seed": draw.getrandbits(63),
            "temperature": draw.uniform(0.5, 1.2),
            "stop_token_ids": ids(2) if draw.random() < 0.2 else [],
            "ignore_eos": True,
            "logprobs": draw.randint(0, 2),
            "return_token_ids": True,
            "stream": draw.random() < 0.7,
            **draw.choice(filters),
            **draw.choice(penalties),
        }
        for _ in range(count)
    ]


async def ask(session: aiohttp.ClientSession, url: str, body: Body) -> Answer | Lost:
    """One try: a refusal, an error event, a cut connection and the session's timeout are all losses."""
    try:
        async with session.post(f"{url}/v1/completions", json=body) as response:
            text = await response.text()
    except (aiohttp.ClientError, TimeoutError) as error:
        return Lost(repr(error))
    if response.status != 200:
        return Lost(f"HTTP {response.status}: {text}")
    return read_answer(text, streamed=body["stream"])
