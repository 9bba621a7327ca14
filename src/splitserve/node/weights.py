"""A restarted node's check that its weights are those that it first loaded."""

from splitserve.errors import SetupError
from splitserve.models.checkpoint.checkpoint import Checkpoint
from splitserve.models.checkpoint.weight_files import fingerprint
from splitserve.options import EngineOptions


def fingerprints(checkpoint: Checkpoint) -> list[str]:
    """Of the model's weights, and then the draft model's."""
    return [_fingerprint(each) for each in (checkpoint, checkpoint.draft) if each]


def require_unchanged(options: EngineOptions, at_launch: list[str]) -> None:
    """It comes before loading, which would take memory and cores from the host's other nodes."""
    checkpoint = Checkpoint.open(options, weights=False)
    for each, expected in zip((checkpoint, checkpoint.draft), at_launch, strict=False):
        if each and (found := _fingerprint(each)) != expected:
            raise SetupError(
                f"The weights of {each.source.name} have changed since launch, from {expected} to {found}, "
                "so this node stays out. Put them back, or start the server again to serve the new ones."
            )


def _fingerprint(checkpoint: Checkpoint) -> str:
    checkpoint.source.fetch(file.name for file in checkpoint.weight_files)
    try:
        return fingerprint(checkpoint.weight_files)
    except OSError as error:
        return f"none that can be read ({error.strerror})"
