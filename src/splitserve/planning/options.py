"""The settings of `splitserve plan`."""

from pydantic import Field

from splitserve.simulation.options import ScenarioOptions


class PlanOptions(ScenarioOptions):
    max_devices: int = Field(
        default=128, ge=1, le=4096, description="Most GPUs, or CPU hosts, with the spares."
    )
    max_checked_requests: int = Field(
        default=100_000,
        ge=100,
        description="A longer trace is judged on stretches of about this many in all.",
    )
    spare_nodes: int | None = Field(
        default=None,
        ge=0,
        le=64,
        description="Nodes to add for failures. Default: 1, but 0 on a single CPU host.",
    )
