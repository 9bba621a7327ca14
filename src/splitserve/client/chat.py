"""`splitserve chat`: a conversation with a running server, in the terminal."""

import contextlib
import importlib
import sys
from collections.abc import Iterator
from typing import Any

from splitserve.client.connection import Connection, RefusedError
from splitserve.client.credentials import Credentials
from splitserve.client.terminal import printable
from splitserve.errors import SetupError


def run_chat(
    url: str,
    model: str | None,
    system_prompt: str | None,
    quick: str | None,
    credentials: Credentials | None = None,
) -> None:
    """Answer `quick`, or else each line of standard input. Piped, it writes the replies and nothing else."""
    connection = Connection(url, credentials)
    # Asking even when the model is given finds a missing server before the user has typed anything.
    chat = _Chat(connection, _choose_model(connection, model), system_prompt)
    if quick is not None:
        chat.say(quick)
    elif sys.stdin.isatty():
        _converse(chat)
    else:
        for line in sys.stdin.buffer:
            if message := line.decode("utf-8-sig", errors="replace").strip():
                chat.say(message)


class _Chat:
    def __init__(self, connection: Connection, model: str, system_prompt: str | None) -> None:
        self.model = model
        self._connection = connection
        self._history = [] if system_prompt is None else [{"role": "system", "content": system_prompt}]

    def say(self, message: str) -> None:
        """Print the reply as it comes. The history gains the turn if any of the reply was shown."""
        question = {"role": "user", "content": message}
        body = {"model": self.model, "messages": [*self._history, question], "stream": True}
        pieces: list[str] = []
        try:
            with contextlib.closing(self._connection.events("/v1/chat/completions", body)) as events:
                for piece in self._pieces(events):
                    pieces.append(piece)
                    print(_displayable(piece), end="", flush=True)
        finally:
            if pieces:
                print(flush=True)
                self._history += [question, {"role": "assistant", "content": "".join(pieces)}]

    def _pieces(self, events: Iterator[Any]) -> Iterator[str]:
        with self._connection.parsing():
            for event in events:
                for choice in event["choices"]:
                    yield choice["delta"].get("content") or ""


def _displayable(text: str) -> str:
    encoding = sys.stdout.encoding or "utf-8"
    return printable(text).encode(encoding, errors="replace").decode(encoding)


def _choose_model(connection: Connection, wanted: str | None) -> str:
    listing = connection.get("/v1/models")
    with connection.parsing():
        names = [str(card["id"]) for card in listing["data"]]
        first = names[0]
    if wanted is not None and wanted not in names:
        raise SetupError(
            f"{connection.url} has no model {wanted!r}. It serves {printable(', '.join(names))}."
        )
    return wanted or first


def _converse(chat: _Chat) -> None:
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")  # Loading it gives `input` line editing and recall.
    print(f"Chatting with {printable(chat.model)}. Ctrl-C stops a reply, and Ctrl-D leaves.")
    while True:
        try:
            if message := input("> ").strip():
                chat.say(message)
        except EOFError:
            print()
            return
        except KeyboardInterrupt:
            print()
        except RefusedError as error:
            print(error, file=sys.stderr)
