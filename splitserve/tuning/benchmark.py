"""One benchmark, from its options to its result."""

import asyncio
import math
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import uvloop
from pydantic import ValidationError
from tqdm import tqdm

from paged_engine.core.errors import SetupError
from splitserve.client.open_files import allow_connections
from splitserve.tuning.client import Client
from splitserve.tuning.load import run_load
from splitserve.tuning.metrics import details, summarise
from splitserve.tuning.options import SAMPLING, BenchOptions
from splitserve.tuning.prompts import load_tokenizer
from splitserve.tuning.records import Reply, Request
from splitserve.tuning.result_file import check_destinations, save
from splitserve.tuning.workload import random_workload

RESULT_VERSION = 1

_RECORDED = {
    "backend",
    "label",
    "dataset_name",
    "random_input_len",
    "random_output_len",
    "random_range_ratio",
    "random_prefix_len",
    "seed",
    "max_concurrency",
    "num_warmups",
    "ignore_eos",
    "goodput",
    *SAMPLING,
}
"""Named one by one, so that no option that may hold a secret reaches a result."""


def bench(**options: Any) -> dict[str, Any]:
    """Run `splitserve bench`, whose flags are the keywords, and return the result that it would save."""
    try:
        checked = BenchOptions(**options)
    except ValidationError as error:
        problem = error.errors()[0]
        raise SetupError(f"{problem['loc'][0]}: {problem['msg']}.") from None
    if _loop_is_running():  # as in a notebook
        with ThreadPoolExecutor(1) as thread:
            result = thread.submit(run_benchmark, checked).result()
    else:
        result = run_benchmark(checked)
    save(result, checked)
    return result


def run_benchmark(options: BenchOptions) -> dict[str, Any]:
    check_destinations(options)
    allow_connections(options.max_concurrency or options.requests)
    return uvloop.run(_measure(options))


async def _measure(options: BenchOptions) -> dict[str, Any]:
    async with Client(options) as client:
        cards = await client.models()
        card = _choose_model(cards, client.model)
        client.model = card["id"]
        root = card["root"] if isinstance(card.get("root"), str) else None
        named = options.model if options.model != card["id"] else None
        tokenizer = options.tokenizer or named or root or card["id"]
        try:
            workload = random_workload(options, load_tokenizer(tokenizer))
        except SetupError as error:
            if card in cards or not cards:
                raise
            listed = ", ".join(repr(other["id"]) for other in cards[:10])
            raise SetupError(f"The server lists {listed}, not {card['id']!r}. {error}") from None
        _check_fit(workload.timed, card.get("max_model_len"))
        for reply in await _run_with_progress(client, workload.warm_up, options, "Warm-up"):
            if reply.failure:
                raise SetupError(f"A warm-up request to {client.endpoint} failed with {reply.failure}")
        date = time.strftime("%Y%m%d-%H%M%S")
        replies = await _run_with_progress(client, workload.timed, options, "Requests")
    result = {
        "version": RESULT_VERSION,
        "date": date,
        "base_url": client.base_url,
        "endpoint": client.endpoint,
        "model_id": options.model or card["id"],
        "tokenizer_id": tokenizer,
        "num_prompts": len(replies),
        "request_rate": _json_number(options.request_rate),
        "burstiness": _json_number(options.burstiness),
        **options.model_dump(include=_RECORDED),
        **summarise(replies, options.metric_percentiles, options.goodput),
        **(details(replies) if options.save_detailed else {}),
        "metadata": options.metadata,
    }
    # vLLM's readers look for metadata at the top, where it may not replace a field of ours.
    return result | {key: value for key, value in options.metadata.items() if key not in result}


async def _run_with_progress(
    client: Client, requests: list[Request], options: BenchOptions, title: str
) -> list[Reply]:
    failed = 0
    hidden = options.disable_tqdm or not requests
    with tqdm(total=len(requests), desc=title, unit="req", disable=hidden, mininterval=0.5) as bar:

        def advance(reply: Reply) -> None:
            nonlocal failed
            if reply.failure:
                failed += 1
                bar.set_postfix(failed=failed, refresh=False)
            bar.update()

        return await run_load(client, requests, options.max_concurrency, advance)


def _choose_model(cards: list[dict[str, Any]], name: str | None) -> dict[str, Any]:
    """A name that is not listed is still sent, as gateways and llama.cpp take names that they do not list."""
    if name is not None:
        by_root = [card for card in cards if card.get("root") == name]
        return next((card for card in cards if card["id"] == name), by_root[0] if by_root else {"id": name})
    if not cards:
        raise SetupError("The server lists no model at /v1/models. Name one with --model.")
    return cards[0]


def _check_fit(requests: list[Request], max_model_len: Any) -> None:
    longest = max(request.prompt_tokens + request.output_tokens for request in requests)
    if isinstance(max_model_len, int) and longest > max_model_len:
        raise SetupError(
            f"A request needs {longest} tokens, and the server allows {max_model_len}. "
            "Lower --random-input-len or --random-output-len."
        )


def _loop_is_running() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def _json_number(value: float) -> float | str:
    return "inf" if math.isinf(value) else value
