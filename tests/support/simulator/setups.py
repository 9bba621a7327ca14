"""Small simulated clusters, and prompts for them."""

import pytest

from .world import World

PROMPT = [1, 2, 3, 0, 1, 2, 3, 1, 1]
OTHER = [3, 3, 2, 1, 0, 0, 1, 2, 2]

each_transport = pytest.mark.parametrize("transport", ["shm", "ucx", "zmq"])


def pair(transport="shm", blocks=32, **world_settings):
    world = World(transport=transport, **world_settings)
    prefill, decode = world.start("prefill", "decode", blocks=blocks)
    (link,) = prefill.links.values()
    return world, prefill, decode, link


def submit_and_hold_its_write(world, prefill, link, prompt=PROMPT):
    link.thread.held = True
    client = world.submit(prompt)
    world.wait(lambda: prefill.scheduler.prompt_tokens_computed > 0)
    return client
