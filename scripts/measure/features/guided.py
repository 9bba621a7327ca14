"""Guided decoding through `splitserve serve`: whether every output is valid, and what the masks cost."""

import json
import statistics
from collections import Counter
from typing import Any

import jsonschema

from scripts.measure.features.guided_schemas import SCHEMAS
from scripts.measure.running import running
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
            question = {"role": "user", "content": f"Describe {subject} in JSON."}
            body = {"messages": [question], "temperature": 1}
            server.answer(body | {"max_tokens": 4})
            for name, seeds in batches.items():
                grammar = {"structured_outputs": {"json": schema}, "max_tokens": 2048}
                replies, guided_s = server.answer_at_once([body | grammar | {"seed": seed} for seed in seeds])
                lengths = [reply["usage"]["completion_tokens"] for reply in replies]
                unguided = [body | {"max_tokens": n, "ignore_eos": True} for n in lengths]
                _, free_s = server.answer_at_once(unguided)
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


def _is_valid(choice: dict[str, Any], schema: dict[str, Any]) -> bool:
    try:
        answer = json.loads(choice["message"]["content"])
        jsonschema.validate(answer, schema, format_checker=jsonschema.FormatChecker())
    except (ValueError, jsonschema.ValidationError):
        return False
    return choice["finish_reason"] == "stop"
