"""How much of a conversation is computed again at each turn."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pydoc_data.topics import topics
from typing import Any

from scripts.measure.running import Server, running

_LAYOUTS = {"split": ["--prefill-nodes=2", "--decode-nodes=2"], "mixed": ["--mixed-nodes=4"]}


def reuse(model: str) -> dict[str, Any]:
    """The share of reusable prompt tokens not recomputed, in 12 chats of 5 turns over four nodes, 4 at once.

    Reusable is all that a prompt has in common with the turn before and its answer, whole blocks or not.
    """
    figures = {}
    for layout, flags in _LAYOUTS.items():
        for mode in ("latency", "round-robin"):
            with (
                running("serve", model, *flags, f"--router-mode={mode}") as server,
                ThreadPoolExecutor(4) as pool,
            ):
                turns = [turn for chat in pool.map(partial(_chat, server), range(12)) for turn in chat]
                share = sum(reused for reused, _ in turns) / sum(reusable for _, reusable in turns)
                fetches = server.cluster()["history_fetches"]
                figures[f"{layout} {mode}"] = {"reused": share, "fetches": fetches}
    return figures


def _chat(server: Server, seed: int) -> list[tuple[int, int]]:
    pick, words = random.Random(seed), " ".join(topics.values()).split()
    messages, known, turns = [], [], []
    for _ in range(5):
        start = pick.randrange(len(words) - 60)
        messages.append({"role": "user", "content": "Explain: " + " ".join(words[start : start + 60])})
        body = {"messages": messages, "max_tokens": 64, "temperature": 0, "return_token_ids": True}
        answer = server.answer(body)
        prompt, (choice,) = answer["prompt_token_ids"], answer["choices"]
        reusable = next(
            (n for n, (a, b) in enumerate(zip(known, prompt, strict=False)) if a != b), len(known)
        )
        turns.append((min(answer["usage"]["prompt_tokens_details"]["cached_tokens"], reusable), reusable))
        messages.append({"role": "assistant", "content": choice["message"]["content"]})
        known = prompt + choice["token_ids"]
        time.sleep(pick.uniform(0, 0.5))
    return turns
