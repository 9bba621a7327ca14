"""What a coordinator tells its nodes to load."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError

from splitserve.errors import SetupError
from splitserve.options import EngineOptions
from splitserve.protocol.messages import Offer


def offered_options(engine: EngineOptions) -> dict[str, Any]:
    """Those that were given."""
    options = engine.model_dump(exclude_unset=True)
    sources = {name: portable_source(options[name]) for name in ("model", "tokenizer") if options.get(name)}
    if draft := engine.of_draft():
        options["speculative_config"]["model"] = portable_source(draft.model)
    return options | sources


def merge_offer(offer: Offer, own: EngineOptions) -> EngineOptions:
    """A node's own flags replace the coordinator's, and its forms of them for one role."""
    given = own.model_dump(exclude_unset=True)
    narrower = {f"{role}_{name}" for role in ("prefill", "decode") for name in given}
    offered = {name: value for name, value in offer.options.items() if name not in narrower}
    try:
        return EngineOptions(**offered | given)
    except ValidationError as error:
        problem = error.errors()[0]
        flag, reason = str(problem["loc"][0]).replace("_", "-"), problem["msg"].removeprefix("Value error, ")
        raise SetupError(f"This node's flags do not go with the coordinator's. --{flag}: {reason}.") from None


def served_revision(offered: EngineOptions, name: str | None = None) -> dict[str, str]:
    """Keeps a node that loaded for an earlier coordinator from answering under another model's name.

    A node whose revision has a name is meant to differ.
    """
    if name is not None:
        return {"name": name}
    return {"model": offered.model + (f"@{offered.revision}" if offered.revision else "")}


def portable_source(source: str) -> str:
    """A hub id, or a folder spelt so that it holds in any working directory."""
    return str(Path(source).resolve()) if Path(source).is_dir() else source
