"""How revisions are named.

The operator knows a revision by its *name*. The coordinator knows it by an id, which adds a digest of what
its nodes have loaded, so that a name that is used again can never continue an older sequence.
"""

import hashlib
import json
import re
from collections.abc import Callable

from splitserve.coordinator.membership.differences import differences, settings_in

DEFAULT_NAME = "default"
NAME_RULE = "1 to 63 letters, digits, dots, dashes and underscores, starting with a letter or a digit"

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}")
_FROM_FILES = ("weights", "config", "rope", "draft_model")


class LaunchedModel:
    """What the model's files held at launch. Every node without a name must have read the same.

    What the launch could not tell is learnt from a node that loaded its offer, and outlasts that node, so
    that files which have changed cannot take its place.
    """

    def __init__(
        self, launch: str, fields: dict[str, str], on_change: Callable[[dict[str, str]], None]
    ) -> None:
        self.launch = launch
        self.fields = fields
        self._on_change = on_change

    def contradicted_by(self, fields: dict[str, str]) -> str:
        """Empty if they agree."""
        ours, held = _from_files(fields), dict(self.fields)
        here, there = settings_in(ours.get("config")), settings_in(held.get("config"))
        # The weights decide whether the head is tied, and another release may know more settings.
        if shared := [key for key in here if key in there and key != "tie_word_embeddings"]:
            ours["config"], held["config"] = (
                json.dumps({k: each[k] for k in shared}) for each in (here, there)
            )
        return differences(ours, held, [name for name in ours if name in held], "the coordinator")

    def learn(self, fields: dict[str, str]) -> None:
        if (known := _from_files(fields) | self.fields) != self.fields:
            self.fields = known
            self._on_change(known)


def _from_files(fields: dict[str, str]) -> dict[str, str]:
    if declared_name(fields) != DEFAULT_NAME:
        return {}
    return {name: fields[name] for name in _FROM_FILES if fields.get(name, "none") != "none"}


def is_name(text: str) -> bool:
    return _NAME.fullmatch(text) is not None


def declared_name(fields: dict[str, str]) -> str:
    """`fields` is the `revision` of a `NodeInfo`."""
    return fields.get("name", DEFAULT_NAME)


def id_of(fields: dict[str, str]) -> str:
    digest = hashlib.blake2b(repr(sorted(fields.items())).encode(), digest_size=8).hexdigest()
    return f"{declared_name(fields)}@{digest}"


def name_of(revision: str) -> str:
    return revision.partition("@")[0]
