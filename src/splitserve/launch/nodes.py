"""Where the launcher's nodes run."""

from dataclasses import dataclass
from typing import Protocol

from splitserve.launch.child import Child
from splitserve.launch.key_file import key_flag
from splitserve.launch.layout import Layout, usable_cores
from splitserve.options import EngineOptions


class Nodes(Protocol):
    @property
    def count(self) -> int: ...

    @property
    def remark(self) -> str | None:
        """Why they are not what the operator may expect."""

    def start(self, control_address: str, key_file: int, children: list[Child]) -> None:
        """Add each process to `children` as it starts, so that a failure leaves none behind."""


@dataclass(frozen=True)
class LocalNodes:
    layout: Layout
    engine: EngineOptions
    lend_cores: bool

    @property
    def count(self) -> int:
        return len(self.layout.nodes)

    @property
    def remark(self) -> str | None:
        return self.layout.remark

    def start(self, control_address: str, key_file: int, children: list[Child]) -> None:
        plans, engine = self.layout.nodes, self.engine
        node = ["node", f"--coordinator={control_address}", f"--nodes-on-host={len(plans)}"]
        node.append(key_flag(key_file))
        shared_threads = min(sum(plan.threads for plan in plans), usable_cores())
        for index, (role, threads, gpu, gpu_share) in enumerate(plans):
            own = [f"--role={role}", f"--node-id=node-{index}", f"--threads={threads}"]
            if gpu is None and self.lend_cores and engine.max_threads is None and threads < shared_threads:
                own.append(f"--max-threads={shared_threads}")
            if gpu is not None:
                # Every node sees every card under the same number, which CUDA IPC relies on.
                utilization = engine.gpu_memory_utilization * gpu_share
                own += [f"--device=cuda:{gpu}", f"--gpu-memory-utilization={utilization}"]
            children.append(Child(f"node-{index}", node + own, (key_file,)))
