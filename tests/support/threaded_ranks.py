"""A sharded model whose followers are threads of the test, on real Gloo sockets. It starts in a moment."""

import contextlib
import queue
import tempfile
from concurrent.futures import ThreadPoolExecutor

import torch

from splitserve.engine.loader import load_runner
from splitserve.engine.ranks.commands import Run
from splitserve.models.checkpoint.checkpoint import Checkpoint
from splitserve.options import EngineOptions

from .runners import BLOCKS, SMALL, generate, sequence

LONG_STEPS = 80


class _Followers:
    def __init__(self, count):
        self.commands = [queue.SimpleQueue() for _ in range(count)]
        self.answered = [queue.SimpleQueue() for _ in range(count)]

    def tell(self, command):
        for commands in self.commands:
            commands.put(command)

    def answers(self):
        return [answered.get(timeout=60) for answered in self.answered]

    def follow(self, runner, store):
        index = runner.peers.shard.rank - 1
        runner.peers.connect(store)
        while (command := self.commands[index].get()) is not None:
            answer = runner.execute(command)
            if not isinstance(command, Run):
                self.answered[index].put(answer)


@contextlib.contextmanager
def threaded_ranks(options, blocks):
    """Yields every rank's runner, warm and on a pool of NaN, and the pools as [block, byte]."""
    checkpoint, shards = Checkpoint.open(options), options.sharding_of("mixed").shards()
    runners = [load_runner(checkpoint, options, lambda _: None, shard=shard) for shard in shards]
    pools = [torch.full((blocks, runner.block_bytes), 0xFF, dtype=torch.uint8) for runner in runners]
    for runner, pool in zip(runners, pools, strict=True):
        runner.attach(pool.view(-1))
    followers = _Followers(len(shards) - 1)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(shards)) as threads:
        following = [threads.submit(followers.follow, runner, f"{folder}/store") for runner in runners[1:]]
        try:
            if following:
                runners[0].peers.connect(f"{folder}/store")
                runners[0].followers = followers
            runners[0].warm_up()
            yield runners, pools
        finally:
            followers.broadcast(None)
            runners[0].close()
            for runner, future in zip(runners[1:], following, strict=True):
                future.result(60)
                runner.close()


def ranks(model, tensor=1, pipeline=1, **options):
    options = SMALL | {"kv_cache_dtype": "float32", "max_num_batched_tokens": LONG_STEPS} | options
    sizes = {"tensor_parallel_size": tensor, "pipeline_parallel_size": pipeline}
    return threaded_ranks(EngineOptions(model=str(model), device="cpu", **sizes, **options), BLOCKS)


def answers(runners, max_tokens=LONG_STEPS):
    prompts = [sequence(n, length, temperature=0, max_tokens=3) for n, length in enumerate((67, 1, 35))]
    tokens = generate(runners[0], prompts, overlap=False, max_tokens=max_tokens)
    return [token.id for each in tokens for token in each], [
        token.logprob for each in tokens for token in each
    ]


def answers_of(model, *sizes, **options):
    with ranks(model, *sizes, **options) as (runners, _):
        return answers(runners)
