"""How revisions are named.

The operator knows a revision by its *name*. The coordinator knows it by an id, which adds a digest of what
its nodes have loaded, so that a name that is used again can never continue an older sequence.
"""

import hashlib
import re

DEFAULT_NAME = "default"
NAME_RULE = "1 to 63 letters, digits, dots, dashes and underscores, starting with a letter or a digit"

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}")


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
