"""A server that speculates beside one that does not, asked the same things in turn."""

import inspect
import json
import random
import statistics
from pydoc_data.topics import topics
from typing import Any

from scripts.measure.running import Server, running, seconds_for
from scripts.measure.steps import open_engine
from scripts.peers.workloads import BATCH, SHORT_PROMPT, SHORT_REPLY, load_corpus
from splitserve.benchmark.prompts import load_tokenizer
from splitserve.core.sampling_params import SamplingParams
from splitserve.engine.offline_engine import OfflineEngine

_TARGET = "HuggingFaceTB/SmolLM2-360M-Instruct"
_ROUNDS = 3
_QUESTIONS = (
    "Why is the sky blue?",
    "Give me some tips for a job interview.",
    "Explain how vaccines work.",
    "Write a short story about a lighthouse keeper.",
    "What should I see on a weekend in Rome?",
    "How do I reverse a linked list in Python?",
)

Task = list[list[dict[str, Any]]]
"""Batches of request bodies. The requests of a batch are sent at once."""


def ngram(model: str) -> dict[str, Any]:
    """Tokens a second with n-gram speculation over those without, on one mixed node."""
    passages = [" ".join(topics[name].split()[:120]) for name in ("truth", "assert", "lambda")]
    functions = [inspect.getsource(function) for function in (statistics.median, statistics.median_low)]
    sampled = {"temperature": 1.0, "seed": 1, "ignore_eos": True}
    tasks = {
        "repeat": [[{"prompt": f"{text}\n\n{text[:40]}", "max_tokens": 128}] for text in passages],
        "code edit": [[_chat(f"Rename `data` to `values` in this function:\n\n{f}")] for f in functions],
        "summary": [[_chat(f"Summarise this:\n\n{text}")] for text in passages],
        "chat": [[_chat(question)] for question in _QUESTIONS],
        "sampled": [[_chat(question) | sampled] for question in _QUESTIONS],
    }
    return _compare(model, {"method": "ngram"}, tasks)


def ngram_batch(model: str) -> dict[str, Any]:
    """The speed of the `batch` workload with n-gram speculation over that without, in 5 runs.

    Two engines take turns step by step, so that a machine whose speed drifts slows both alike.
    """
    ratios, pick, corpus = [], random.Random(0), load_corpus(load_tokenizer(model))
    with open_engine(model) as plain, open_engine(model, speculative_config={"method": "ngram"}) as guessing:
        for _ in range(5):
            starts = pick.sample(range(len(corpus) - SHORT_PROMPT), 2 * BATCH)
            prompts = [corpus[at : at + SHORT_PROMPT] for at in starts]
            plain_s, guessing_s = _in_turns([plain, guessing], prompts)
            ratios.append(plain_s / guessing_s)
    counts = guessing.draft_counts
    return {"ratios": sorted(ratios), "drafted": counts.draft_tokens, "accepted": counts.accepted_tokens}


def _in_turns(engines: list[OfflineEngine], prompts: list[list[int]]) -> list[float]:
    params = SamplingParams(temperature=0, seed=0, max_tokens=SHORT_REPLY)
    left, seconds = {engine: list(prompts) for engine in engines}, dict.fromkeys(engines, 0.0)
    while working := [engine for engine in engines if engine.busy or left[engine]]:
        engine = min(working, key=seconds.__getitem__)
        while left[engine] and len(engine.scheduler.sequences) < BATCH:
            engine.add(left[engine].pop(), params)
        seconds[engine] += seconds_for(engine.step)
    return list(seconds.values())


def draft_model(model: str) -> dict[str, Any]:
    """The same for SmolLM2-360M-Instruct, with --model as its int8 draft."""
    sampled = {"temperature": 0.7, "seed": 1}
    tasks = {
        "chat": [[_chat(question)] for question in _QUESTIONS],
        "sampled": [[_chat(question) | sampled] for question in _QUESTIONS[:3]],
        "16 streams": [[_chat(_QUESTIONS[n % 6], 48) | sampled | {"seed": n} for n in range(16)]],
    }
    return _compare(_TARGET, {"model": model, "quantization": "int8"}, tasks)


def _chat(content: str, max_tokens: int = 128) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": content}], "max_tokens": max_tokens}


def _compare(model: str, config: dict[str, Any], tasks: dict[str, Task]) -> dict[str, Any]:
    """Each time is the median of the rounds, with the prompt already cached."""
    figures = {}
    with (
        running("serve", model, "--mixed-nodes=1") as plain,
        running("serve", model, "--mixed-nodes=1", f"--speculative-config={json.dumps(config)}") as guessing,
    ):
        for name, batches in tasks.items():
            before, tokens, plain_s, guessing_s = guessing.node("mixed"), 0, 0.0, 0.0
            for batch in batches:
                for server in (plain, guessing):
                    _ask(server, [body | {"max_tokens": 1} for body in batch])
                runs = [_ask(server, batch) for _ in range(_ROUNDS) for server in (plain, guessing)]
                if any(outputs != runs[0][0] for outputs, _ in runs):
                    raise RuntimeError(f"speculation changed an answer of the task {name}")
                tokens += sum(map(len, runs[0][0]))
                plain_s += statistics.median(seconds for _, seconds in runs[::2])
                guessing_s += statistics.median(seconds for _, seconds in runs[1::2])
            after = guessing.node("mixed")
            drafted, accepted = (after[key] - before[key] for key in ("draft_tokens", "accepted_tokens"))
            figures[name] = {
                "plain_tokens_per_s": tokens / plain_s,
                "ratio": plain_s / guessing_s,
                "acceptance": accepted / drafted if drafted else None,
                "drafted_for_each_token": drafted / tokens / _ROUNDS,
            }
    return figures


def _ask(server: Server, bodies: list[dict[str, Any]]) -> tuple[list[list[int]], float]:
    usual = {"temperature": 0, "return_token_ids": True}
    answers, seconds = server.answer_at_once([usual | body for body in bodies])
    return [answer["choices"][0]["token_ids"] for answer in answers], seconds
