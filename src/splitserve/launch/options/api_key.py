"""Where API keys and admin keys come from. No message here shows one."""

import os
import re
from typing import NamedTuple

from splitserve.errors import SetupError

KEY_VARIABLE = "SPLITSERVE_API_KEY"
ADMIN_KEY_VARIABLE = "SPLITSERVE_ADMIN_KEY"


class KeySource(NamedTuple):
    flag: str
    variables: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.flag} or ${self.variables[0]}"


API_KEY = KeySource("--api-key", (KEY_VARIABLE, "VLLM_API_KEY"))
ADMIN_KEY = KeySource("--admin-key", (ADMIN_KEY_VARIABLE,))

UNEXPANDED = re.compile(r"\$[A-Z][A-Z0-9_]*|\$\{.+\}|\$\(.+\)")
"""Where no shell ran, as in a config file. Taken as it stands, it would be a key that anyone can guess."""


def check_key(key: str, source: str) -> str:
    if not re.fullmatch("[!-~]+", key):
        fault = "may hold only printable ASCII, and no space" if key else "is empty"
        raise SetupError(f"The key in {source} {fault}.")
    return key


def server_keys(given: tuple[str, ...] | None, source: KeySource = API_KEY) -> tuple[str, ...]:
    """An empty variable is refused: it is likelier a secret that went missing than a wish for no key."""
    if given is not None:
        return given
    for name in source.variables:
        if name in os.environ:
            keys = tuple(check_key(key, f"${name}") for key in os.environ[name].split() or [""])
            if any(map(UNEXPANDED.fullmatch, keys)):
                raise SetupError(f"The key in ${name} is the name of a variable, which nothing has expanded.")
            return keys
    return ()


def client_key(given: str | None, source: KeySource = API_KEY) -> str | None:
    """Of several keys in the environment, the first."""
    if given is not None:
        return check_key(given.strip(), source.flag)
    for name in source.variables:
        if keys := os.environ.get(name, "").split():
            return check_key(keys[0], f"${name}")
    return None
