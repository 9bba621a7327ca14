"""Guided decoding through `splitserve serve`: whether every output is valid, and what the masks cost."""

import contextlib
import http.client
import json
import statistics
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jsonschema

from scripts.measure.guided_schemas import SCHEMAS
from scripts.measure.running import Server, running
from scripts.measure.servers import SPLIT

SAMPLES = 10


def guided(model: str) -> dict[str, Any]:
    """200 sampled answers to 20 schemas: how many are valid, and their time a token over unguided ones'.

    Each batch is followed by an unguided one with the same prompt and lengths. The times are whole
    requests, with the prompt already cached, so they include compiling the grammar.
    """
    batches = {"one_at_a_time": range(1), "nine_at_once": range(1, SAMPLES)}
    totals: dict[str, Counter[str]] = {name: Counter() for name in batches}
    ratios: dict[str, list[float]] = {name: [] for name in batches}
    invalid = []
    with running("serve", model, *SPLIT) as server:
        for subject, schema in SCHEMAS.items():
            body = {
                "messages": [{"role": "user", "content": f"Describe {subject} in JSON."}],
                "temperature": 1,
            }
            _ask(server, [body | {"max_tokens": 4}])
            for name, seeds in batches.items():
                guide = {"structured_outputs": {"json": schema}, "max_tokens": 2048}
                replies, guided_s = _ask(server, [body | guide | {"seed": seed} for seed in seeds])
                lengths = [reply["usage"]["completion_tokens"] for reply in replies]
                _, free_s = _ask(server, [body | {"max_tokens": n, "ignore_eos": True} for n in lengths])
                totals[name].update({"tokens": sum(lengths), "guided_s": guided_s, "unguided_s": free_s})
                ratios[name].append(guided_s / free_s)
                invalid += [subject for reply in replies if not _is_valid(reply["choices"][0], schema)]
    count = len(SCHEMAS) * SAMPLES
    return {"answers": count, "valid": count - len(invalid), "invalid": invalid} | {
        name: {
            "tokens": total["tokens"],
            "guided_ms_a_token": 1e3 * total["guided_s"] / total["tokens"],
            "unguided_ms_a_token": 1e3 * total["unguided_s"] / total["tokens"],
            "ratio": total["guided_s"] / total["unguided_s"],
            "median_ratio": statistics.median(ratios[name]),
        }
        for name, total in totals.items()
    }


def _ask(server: Server, bodies: list[dict[str, Any]]) -> tuple[list[Any], float]:
    def post(body: dict[str, Any]) -> Any:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as link:
            link.request("POST", "/v1/chat/completions", json.dumps(body))
            reply = json.load(link.getresponse())
        if "error" in reply:
            raise RuntimeError(reply["error"]["message"])
        return reply

    with ThreadPoolExecutor(len(bodies)) as pool:
        started = time.perf_counter()
        return list(pool.map(post, bodies)), time.perf_counter() - started


def _is_valid(choice: dict[str, Any], schema: dict[str, Any]) -> bool:
    try:
        answer = json.loads(choice["message"]["content"])
        jsonschema.validate(answer, schema, format_checker=jsonschema.FormatChecker())
    except (ValueError, jsonschema.ValidationError):
        return False
    return choice["finish_reason"] == "stop"
