"""A `Backend` that emits chosen token ids, and the real HTTP server around it in a thread."""

import asyncio
import itertools
import queue
import socket
import threading
from collections.abc import Iterable

import uvloop

from splitserve.api.server import serve_http
from splitserve.core.sampling_params import SamplingParams
from splitserve.core.sequence import Sequence, Token
from splitserve.models.checkpoint.checkpoint import Checkpoint
from splitserve.options import EngineOptions
from splitserve.text.served_model import ServedModel

from .descriptions import described

WAIT_S = 20
"""How long a test waits for something that should happen at once."""


def load_served_model(model=None, **settings) -> ServedModel:
    """The text side of a checkpoint, served as "m". The default is SmolLM2."""
    options = EngineOptions() if model is None else EngineOptions(model=str(model))
    checkpoint = Checkpoint.open(options)
    return ServedModel.load(
        name="m",
        root=options.model,
        folder=checkpoint.folder,
        tokenizer_folder=checkpoint.tokenizer_folder,
        vocab_size=checkpoint.config.vocab_size,
        **settings,
    )


class Gate:
    """A step of a script that holds the generation until the test opens it."""

    def __init__(self):
        self.reached = threading.Event()
        self._opened = threading.Event()

    def open(self):
        self._opened.set()

    async def wait(self):
        self.reached.set()
        while not self._opened.is_set():
            await asyncio.sleep(0.002)


class ScriptedGeneration:
    """Plays a script. A step is an id or `Token`, a list of them for one `read()`, a `Gate`, or an error.

    The engine's own `Sequence` decides when it ends, so stop ids and limits act as they do on a node.
    """

    def __init__(self, prompt, params, script: Iterable, cached_tokens):
        self.prompt = list(prompt)
        self.params = params
        self.cached_tokens = cached_tokens
        self.revision = "default@0"
        self.finished = False
        self.closed = threading.Event()
        self._script = iter(script)
        self._sequence = Sequence(0, 0, params, list(prompt), len(prompt))

    async def read(self):
        assert not self.closed.is_set(), "read after close"
        await asyncio.sleep(0)
        step = next(self._script, None)
        while isinstance(step, Gate):
            await step.wait()
            step = next(self._script, None)
        assert step is not None, "the script ran out before the sequence ended"
        if isinstance(step, Exception):
            raise step
        tokens = []
        for item in step if isinstance(step, list) else [step]:
            tokens.append(self._sequence.append(item if isinstance(item, Token) else Token(item)))
            if tokens[-1].finish_reason:
                break
        return tokens

    def close(self, *, finished=False):
        self.finished = finished or self.finished
        self.closed.set()


class ScriptedBackend:
    def __init__(self):
        self.reset()

    def reset(self):
        self.ready = True
        self.max_model_len = 256
        self.cached_tokens = 0
        self.cluster = described(limits={}, nodes=[], links=[])
        self.script: Iterable = itertools.repeat(100)
        """What each new generation plays."""
        self.refusal: Exception | None = None
        self.generations: list[ScriptedGeneration] = []
        self.resets = 0
        self.weights = None
        self.drains: list[tuple[str, bool]] = []

    def play(self, *steps):
        self.script = steps

    @property
    def last(self) -> ScriptedGeneration:
        return self.generations[-1]

    async def submit(self, prompt, params, terms):
        self.terms = terms
        if self.refusal is not None:
            raise self.refusal
        for _ in range(params.n):
            self.generations.append(ScriptedGeneration(prompt, params, self.script, self.cached_tokens))
        return self.generations[-params.n :]

    async def score(self, prompt, params, terms):
        """Token i of the prompt gets -i."""
        scores = [Token(token_id, -float(i), ((7, -0.5),)) for i, token_id in enumerate(prompt[1:], 1)]
        until_the_end = SamplingParams(max_tokens=len(scores))
        return ScriptedGeneration(prompt, until_the_end, [scores], 0)

    async def reset_prefix_cache(self):
        self.resets += 1

    async def describe(self):
        return self.cluster

    async def metrics(self, model_name):
        return f'vllm:num_requests_running{{model_name="{model_name}"}} 0\n'.encode()

    async def set_role(self, node_id, role):
        if self.refusal is not None:
            raise self.refusal
        for node in self.cluster["nodes"]:
            if node["id"] == node_id and role != "auto":
                node["role"] = role

    async def set_weights(self, by_name):
        if self.refusal is not None:
            raise self.refusal
        self.weights = by_name

    async def drain(self, node_id, *, force):
        if self.refusal is not None:
            raise self.refusal
        self.drains.append((node_id, force))
        return 4242


class ApiServer:
    """`serve_http` on a loopback port, for the length of a `with` block."""

    def __init__(self, model, backend):
        self.model = model
        self.backend = backend
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self._started = queue.SimpleQueue()
        self._thread = threading.Thread(target=lambda: uvloop.run(self._serve()), daemon=True)

    async def _serve(self):
        stop, self._closing = asyncio.Event(), asyncio.Event()
        self._started.put((asyncio.get_running_loop(), stop))
        await serve_http(self.model, self.backend, self._listener, stop, self._closing)

    def __enter__(self):
        self._thread.start()
        self._loop, self._stop = self._started.get(timeout=WAIT_S)
        return self

    @property
    def running(self):
        return self._thread.is_alive()

    def refuse_new_requests(self):
        self._loop.call_soon_threadsafe(self._closing.set)

    def stop(self):
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._stop.set)
            self._thread.join(WAIT_S)
        assert not self._thread.is_alive(), "the server did not shut down"

    def __exit__(self, *exception):
        self.stop()
