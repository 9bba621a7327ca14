"""Signatures that carry omitted thoughts to the next turn, since the server stores nothing."""

import base64

_PREFIX = "splitserve.1."


def signature_of(thoughts: str) -> str:
    return _PREFIX + base64.b64encode(thoughts.encode()).decode()


def thoughts_in(signature: str) -> str:
    """Empty for a signature of any other kind. Raises `ValueError` for a damaged one."""
    if not signature.startswith(_PREFIX):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_PREFIX), validate=True).decode()
    except ValueError:
        raise ValueError("its 'signature' is damaged: send it back as it came") from None
