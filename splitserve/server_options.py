"""The settings of a coordinator's process: where it listens, and its HTTP side."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

KEY_FILE_HELP = "A file with the cluster's shared secret. Needed for nodes beyond loopback."


class ServerOptions(BaseModel):
    """Each field is a flag of the command; its description is the flag's help."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    host: str = Field(default="127.0.0.1", description="The address that the API listens on.")
    port: int = Field(default=8000, ge=0, le=65535, description="The API's port. 0 takes any that is free.")
    control_host: str = Field(
        default="127.0.0.1", description="The address that nodes join on. Beyond loopback it needs the key."
    )
    cluster_key_file: str | None = Field(default=None, description=KEY_FILE_HELP)
    served_model_name: str | None = Field(
        default=None, min_length=1, description="The model's name in the API. Default: MODEL."
    )
    chat_template: str | None = Field(
        default=None, description="A Jinja template, or its file, to use for chats."
    )
    generation_config: Literal["auto", "vllm"] = Field(
        default="auto",
        description="auto takes sampling defaults from the model's files; vllm uses neutral ones.",
    )
