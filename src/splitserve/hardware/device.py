"""One kind of hardware with one model on it, in the same terms whether measured or estimated."""

from dataclasses import dataclass
from typing import Any

from splitserve.core.cost_model import CostModel, cost_at
from splitserve.hardware.formats import DataSheet, MeasuredProfile
from splitserve.hardware.roofline import LINK_EFFICIENCY, ModelCosts, estimate_cost, kv_tokens
from splitserve.protocol.messages import Role

_ESTIMATED_STEP_NOISE = 0.03
_UNKNOWN_LINK_GIGABYTES_PER_S = 1.0


@dataclass(frozen=True, eq=False)
class Device:
    """A GPU, or a whole CPU host."""

    source: DataSheet | MeasuredProfile
    shape: ModelCosts
    price_per_hour: float

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def estimated(self) -> bool:
        return isinstance(self.source, DataSheet)

    @property
    def has_draft_model(self) -> bool:
        """If it was measured with one, its costs and its KV include that model's."""
        return any(flag.startswith("--speculative-config") and "draft_model" in flag for flag in self.flags)

    @property
    def cores(self) -> int:
        """0 for a GPU."""
        source = self.source
        if isinstance(source, DataSheet) or source.device == "gpu":
            return 0
        return max(node.threads for node in source.nodes)

    @property
    def per_host(self) -> int:
        return self.source.cards_per_host if isinstance(self.source, DataSheet) else 1 if self.cores else 8

    @property
    def node_sizes(self) -> list[int]:
        """The cards that a node can have, from the fewest. A profile holds only for those that it had."""
        if isinstance(self.source, MeasuredProfile):
            return [self.source.tensor_parallel_size]
        return [size for size in self.shape.tensor_parallel_sizes if size <= self.per_host]

    @property
    def step_noise(self) -> float:
        return _ESTIMATED_STEP_NOISE if isinstance(self.source, DataSheet) else self.source.step_noise

    @property
    def step_tokens(self) -> int:
        """The default of --max-num-batched-tokens."""
        return self.setting("max-num-batched-tokens") or (512 if self.cores else 4096)

    @property
    def flags(self) -> list[str]:
        """The engine flags that it was measured with."""
        return [] if isinstance(self.source, DataSheet) else self.source.flags

    def setting(self, name: str) -> int | None:
        """The number among those flags."""
        values = (flag.removeprefix(f"--{name}=") for flag in self.flags if flag.startswith(f"--{name}="))
        return next((int(value) for value in values if value.isdecimal()), None)

    def cost(self, role: Role, size: int) -> CostModel:
        """`size` is a node's cards, or on a CPU its threads."""
        if isinstance(self.source, DataSheet):
            return estimate_cost(self.shape, self.source, size)
        # A node learns best the terms that its own role exercises, so that role's model is preferred.
        nodes = sorted(self.source.nodes, key=lambda node: (node.role == role, node.role == "mixed"))
        return (
            cost_at({node.threads: node.cost_model for node in nodes}, size)
            if self.cores
            else nodes[-1].cost_model
        )

    def kv_tokens(self, cards: int) -> int:
        source = self.source
        return kv_tokens(self.shape, source, cards) if isinstance(source, DataSheet) else source.kv_tokens

    @property
    def kv_bytes(self) -> float:
        return self.shape.kv_bytes if isinstance(self.source, DataSheet) else self.source.kv_bytes_per_token

    def link_gigabytes_per_s(self, cards: int, *, one_host: bool) -> float:
        source = self.source
        if isinstance(source, DataSheet):
            return (
                cards
                * LINK_EFFICIENCY
                * (source.link_gigabytes_per_s if one_host else source.network_gigabytes_per_s)
            )
        return (one_host and source.link_gigabytes_per_s) or _UNKNOWN_LINK_GIGABYTES_PER_S

    def ceilings(self) -> dict[str, Any]:
        """Of one device: its data sheet's, or the rates that its cost model implies."""
        if isinstance(self.source, DataSheet):
            flops, bandwidth = self.source.teraflops * 1e12, self.source.memory_gigabytes_per_s * 1e9
        else:
            cost = self.cost("mixed", self.cores)
            cards = self.source.tensor_parallel_size
            flops = self.shape.token_flops / cost.token_s / cards
            bandwidth = self.shape.streamed_bytes / cost.step_s / cards
        return {
            "name": self.name,
            "estimated": self.estimated,
            "flops_per_s": flops,
            "bytes_per_s": bandwidth,
        }
