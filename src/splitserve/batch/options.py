"""The settings of one batch, apart from those of its server."""

from pydantic import Field

from splitserve.launch.options.flags import Options


class BatchOptions(Options):
    input_file: str
    output_file: str
    overwrite: bool = Field(default=False, description="Empty the output first, instead of resuming.")
    retry_failed: bool = Field(default=False, description="On resuming, run the lines that failed again.")
    max_concurrency: int | None = Field(
        default=None, ge=1, le=16384, description="Most requests in flight. Default: what fills the nodes."
    )
    server_timeout: float = Field(
        default=120.0, ge=0, description="Stop, ready to resume, when the server is away this many seconds."
    )
    disable_tqdm: bool = Field(default=False, description="Show no progress bar.")
