"""The faults: their order, and what each does to a node."""

import asyncio
import random
import signal
from typing import Literal, NamedTuple

from chaos_parts.fleet import Fleet, Process

Kind = Literal["kill", "short freeze", "long freeze", "drain"]

_MIX: tuple[Kind, ...] = ("kill", "drain", "long freeze", "short freeze", "kill", "drain")
_FREEZE_IN_TIMEOUTS = {"short freeze": 0.25, "long freeze": 1.5}


class Fault(NamedTuple):
    kind: Kind
    role: str
    """The role to hit, if a node of it is seen at work early enough."""
    after: float
    """The share of its wave that has ended before it may come."""
    on_a_whole_cluster: bool
    """Otherwise it comes while earlier victims may still be frozen or starting."""
    by_signal: bool
    """A drain is asked for by SIGTERM, or through the API."""


def draw_faults(count: int, roles: list[str], draw: random.Random) -> list[Fault]:
    kinds = [_MIX[index % len(_MIX)] for index in range(count)]
    draw.shuffle(kinds)
    return [
        Fault(kind, draw.choice(roles), draw.uniform(0, 0.25), draw.random() < 0.5, draw.random() < 0.5)
        for kind in kinds
    ]


async def inflict(fault: Fault, victim: Process, fleet: Fleet, node_timeout_s: float) -> None:
    child = victim.process
    if fault.kind == "kill":
        victim.expected_exit = -signal.SIGKILL
        child.kill()
    elif fault.kind == "drain":
        victim.expected_exit = 0
        if fault.by_signal:
            child.terminate()
        else:
            async with fleet.session.post(f"{fleet.url}/cluster/nodes/{victim.name}/drain") as response:
                if not response.ok:
                    fleet.wrong_exits.append(f"{victim.name} would not drain: {await response.text()}")
                    child.terminate()
    else:
        victim.frozen = True
        child.send_signal(signal.SIGSTOP)
        await asyncio.sleep(_FREEZE_IN_TIMEOUTS[fault.kind] * node_timeout_s)
        child.send_signal(signal.SIGCONT)
        # An evicted node is on its way back, and one that was not has spoken again.
        await asyncio.sleep(0.5)
        victim.frozen = False
