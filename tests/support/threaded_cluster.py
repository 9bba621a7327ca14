"""A whole cluster as threads of the test, on real sockets and kernels, so that the test can hold any part."""

import asyncio
import contextlib
import socket
import threading

from coordinator.cluster import Cluster
from coordinator.service import CoordinatorService
from coordinator.settings import ClusterOptions
from kv_transfer.channel import CoordinatorChannel, NodeChannel
from kv_transfer.protocol.messages import Offer
from paged_engine.options import EngineOptions
from splitserve.node.assembly import assemble_node
from tests.support.answers import Client
from tests.support.scripted_backend import ApiServer, load_served_model
from tests.support.waiting import eventually


class Hold:
    """Parks calls of a method while it is shut."""

    def __init__(self, function):
        self._function = function
        self._open = threading.Event()
        self._open.set()
        self.reached = threading.Event()

    def __call__(self, *arguments):
        if not self._open.is_set():
            self.reached.set()
            self._open.wait(60)
        return self._function(*arguments)

    def shut(self):
        self.reached.clear()
        self._open.clear()

    def let_go(self):
        self._open.set()


class _Coordinator(ApiServer):
    def __init__(self, model, options, nodes):
        super().__init__(load_served_model(model), None)
        self.channel = CoordinatorChannel(socket.create_server(("127.0.0.1", 0)))
        self._options, self._nodes = options, nodes

    async def _serve(self):
        self.backend = CoordinatorService(
            Cluster(1, self._options, Offer({}), {}),
            self.channel,
            self._options,
            max_model_len=1024,
            min_nodes=self._nodes,
            on_silent_node=print,
        )
        control = asyncio.create_task(self.backend.run())
        await super()._serve()
        control.cancel()
        await asyncio.wait([control])
        self.channel.close()


@contextlib.contextmanager
def threaded_cluster(model, nodes, **cluster_options):
    """`nodes` lists (role, engine options). Yields a client and the nodes, and checks that all ends clean."""
    with contextlib.ExitStack() as stack:
        options = ClusterOptions(node_timeout_s=60, **cluster_options)
        coordinator = stack.enter_context(_Coordinator(model, options, len(nodes)))
        started = []
        for role, settings in nodes:
            engine = EngineOptions(
                model=model, **{"device": "cpu", "threads": 1, "num_gpu_blocks_override": 64} | settings
            )
            channel = stack.enter_context(contextlib.closing(NodeChannel(coordinator.channel.address)))
            node = stack.enter_context(assemble_node(channel, role, engine, transport=options.transport))
            node.memory.rows[:] = 0xFF  # NaN, in every type
            thread = threading.Thread(target=node.loop.run, daemon=True)
            thread.start()
            stack.callback(thread.join, 60)
            stack.callback(node.loop.stop)
            started.append(node)
        eventually(lambda: coordinator.backend.ready)
        client = Client(coordinator.url)
        yield client, started
        client.wait_until_clean()
