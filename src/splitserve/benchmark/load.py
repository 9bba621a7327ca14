"""Sends each request when it is due, whatever has become of those before it."""

import asyncio
import sys
import time
from collections.abc import Callable, Iterable

from splitserve.benchmark.client import Client
from splitserve.benchmark.records import Reply, Request


async def run_load(
    client: Client,
    requests: Iterable[Request],
    max_concurrency: int | None = None,
    on_reply: Callable[[Reply], None] | None = None,
) -> list[Reply]:
    """`requests` are in order of arrival. If all are due at once, `max_concurrency` makes a closed loop."""
    slots = asyncio.Semaphore(max_concurrency or sys.maxsize)

    async def send(request: Request, due: float) -> Reply:
        reply = await client.send(request)
        slots.release()
        reply.queued = max(reply.sent - due, 0.0)
        if on_reply:
            on_reply(reply)
        return reply

    start, tasks = time.perf_counter(), []
    async with asyncio.TaskGroup() as group:
        for request in requests:
            due = start + request.arrival
            await asyncio.sleep(max(due - time.perf_counter(), 0))
            await slots.acquire()
            tasks.append(group.create_task(send(request, due)))
    return [task.result() for task in tasks]
