import asyncio
import json
import socket
import threading

import pytest
from aiohttp import web

from support.api.scripted_coordinator import WAIT_S


class OtherServer:
    """Answers every POST with `steps`: events, raw bytes, or coroutine functions of the HTTP request."""

    def __init__(self):
        self.steps, self.refusal, self.bodies, self.headers = [], None, [], []
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self.listener.getsockname()[1]}"

    async def answer(self, request):
        self.bodies.append(await request.json())
        self.headers.append(request.headers)
        if self.refusal is not None:
            return web.json_response(self.refusal[1], status=self.refusal[0])
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for step in self.steps:
            if callable(step):
                await step(request)
            else:
                await response.write(
                    step if isinstance(step, bytes) else f"data: {json.dumps(step)}\n\n".encode()
                )
        return response


@pytest.fixture
def other():
    server, app, loop = OtherServer(), web.Application(), asyncio.new_event_loop()
    app.router.add_post("/{path:.*}", server.answer)
    runner = web.AppRunner(app, handler_cancellation=True)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.SockSite(runner, server.listener).start())
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    yield server
    asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result(WAIT_S)
    loop.call_soon_threadsafe(loop.stop)
    thread.join(WAIT_S)
    loop.close()
