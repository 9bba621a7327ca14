"""`splitserve node`: ask the coordinator what to load, load it, and serve until told to stop."""

import contextlib
import gc
import logging
import signal
import time
from collections.abc import Callable

from splitserve.errors import SetupError
from splitserve.node.assembly import assemble_node
from splitserve.node.health import Health
from splitserve.node.weights import fingerprints, require_unchanged
from splitserve.options import EngineOptions
from splitserve.process.launcher_link import LauncherLink
from splitserve.process.offer import served_revision, taken_options
from splitserve.process.snapshot import Snapshot
from splitserve.protocol.channel import NodeChannel
from splitserve.protocol.messages import Envelope, Hello, Offer, Role
from splitserve.protocol.network import Network
from splitserve.protocol.session import incarnation_of

log = logging.getLogger(__name__)

_REMARK_AFTER_S = 5.0
_GIVE_UP_AFTER_S = 120.0


def run_node(
    role: Role,
    coordinator: str,
    network: Network,
    own: EngineOptions,
    name: str | None,
    nodes_on_host: int,
    launcher: LauncherLink | None,
    health: Health,
    revision_name: str | None = None,
    weights_at_launch: list[str] | None = None,
) -> None:
    """`weights_at_launch` is what an earlier run of this node told its launcher."""
    with contextlib.ExitStack() as stack:
        channel = stack.enter_context(contextlib.closing(NodeChannel(coordinator, network.key)))
        offer = _ask_what_to_load(channel, coordinator)
        options = taken_options(offer, own).for_role(role)
        launch = None
        if offer.snapshot and revision_name is None:  # a named revision is there to bring other files
            snapshot = Snapshot(**offer.snapshot)
            launch = snapshot.folder if snapshot.is_loaded_by(options) else None
            options = stack.enter_context(snapshot.for_node(options, checks_weights=bool(weights_at_launch)))
        if weights_at_launch:
            require_unchanged(options, weights_at_launch)
        served = served_revision(EngineOptions(**offer.options), revision_name)
        node = stack.enter_context(
            assemble_node(
                channel, role, options, name, nodes_on_host, served, network, offer.transport, launch
            )
        )
        node.loop.health = health
        if launcher:
            # Less memory will be free by then, and a smaller pool could not hold its own requests.
            pool = [f"--num-gpu-blocks-override={node.memory.blocks}", "--nodes-on-host=1"]
            weights = [f"--weights-at-launch={each}" for each in fingerprints(node.checkpoint)]
            launcher.tell("restart_with", pool + weights)
        node.engine.grammars.warm_up()
        _on_signals([node.loop.drain, node.loop.stop])
        gc.freeze()  # or a full collection would walk all of torch between two tokens
        node.loop.run()
        if not (node.machine.draining or node.loop.stopping):
            raise SetupError(f"The node left the cluster: {node.machine.left_because}. Start it again.")
        log.info("left the cluster: %s", node.machine.left_because)


def _on_signals(actions: list[Callable[[], None]]) -> None:
    """Each SIGINT or SIGTERM takes the next action. One more kills, which ends even a stuck step."""

    def act(*_: object) -> None:
        _on_signals(actions[1:])
        actions[0]()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, act if actions else signal.SIG_DFL)


def _ask_what_to_load(channel: NodeChannel, coordinator: str) -> Offer:
    hint = "The port to give is the coordinator's --control-port, not the API's."
    started, remarked = time.monotonic(), False
    while (waited_s := time.monotonic() - started) < _GIVE_UP_AFTER_S:
        if waited_s > _REMARK_AFTER_S and not remarked:
            log.info("waiting for a coordinator at %s. %s", coordinator, hint)
            remarked = True
        channel.send(Envelope(incarnation_of(channel.process, 0), "", 0, Hello()))
        channel.socket.poll(100)
        for envelope in channel.receive():
            if isinstance(envelope.message, Offer):
                return envelope.message
    raise SetupError(f"No coordinator answered at {coordinator} in {_GIVE_UP_AFTER_S:g} s. {hint}")
