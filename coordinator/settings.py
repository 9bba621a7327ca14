"""The coordinator's own settings."""

from pydantic import BaseModel, ConfigDict, Field

from kv_transfer.protocol.messages import TransportChoice


class ClusterOptions(BaseModel):
    """Each field is a flag of the command; its description is the flag's help."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    transport: TransportChoice = Field(
        default="auto",
        description="How KV crosses. auto is shm within a host; between hosts ucx if installed, else zmq.",
    )
    max_queued_requests: int = Field(
        default=4096, ge=1, description="Past this many waiting, new requests get 429."
    )
    node_timeout_s: float = Field(
        default=10.0,
        ge=1,
        description="A node that is silent this long is evicted. It must exceed the longest step.",
    )
    shutdown_timeout: float = Field(
        default=25.0,
        ge=0,
        description="Seconds that live requests get on a draining node, and on the server after SIGTERM.",
    )
    seed: int | None = Field(default=None, description="Seeds the seeds of requests that bring none.")
