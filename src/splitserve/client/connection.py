"""Requests to a server, with every failure as one clear `SetupError`."""

import json
import ssl
import unicodedata
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from http.client import HTTPException, HTTPResponse
from typing import Any
from urllib.error import HTTPError, URLError
from urllib.parse import urlsplit
from urllib.request import HTTPSHandler, ProxyHandler, Request, build_opener

from splitserve.client.credentials import Credentials
from splitserve.client.sse import DONE, read_events
from splitserve.errors import SetupError
from splitserve.launch.settings.api_key import ADMIN_KEY, API_KEY

QUERY_TIMEOUT_S = 10
TOKEN_TIMEOUT_S = 600
"""Long enough to wait in a queue and then for a long prompt to be read."""


class RefusedError(SetupError):
    """The server is there, and answered with an error."""


def printable(text: str) -> str:
    """Drop control characters, with which text from a server could drive the terminal."""
    return "".join(c for c in text if c in "\n\t" or unicodedata.category(c) not in ("Cc", "Cs"))


def tls_advice(cause: BaseException | str, *, secure: bool) -> str | None:
    """What to change, if TLS could be why a first request failed."""
    if isinstance(cause, ssl.SSLCertVerificationError):
        return (
            f"its certificate is not trusted ({cause.verify_message.rstrip('.')}). "
            "Use the name that it was issued for, and give a private authority in --ssl-ca-certs."
        )
    if isinstance(cause, ssl.SSLError) and cause.reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
        return "it does not speak TLS. Use http://."
    if not isinstance(cause, ssl.SSLError | ConnectionResetError | BrokenPipeError):
        return None
    if secure:
        return "it hung up. If it asks for a client's certificate, give --ssl-certfile and --ssl-keyfile."
    return "it hung up. If it serves TLS, use https://."


class Connection:
    def __init__(self, url: str, credentials: Credentials | None = None, *, admin: bool = False) -> None:
        """`url` may lack its scheme, and may end in /v1. `admin` is for changing the cluster."""
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        try:
            parts = urlsplit(self.url)
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        if not valid:
            raise SetupError(f"{url!r} is not a server's address, such as http://127.0.0.1:8000.")
        # A proxy named in the environment cannot reach this machine's loopback.
        self.local = parts.hostname in ("localhost", "127.0.0.1", "::1", "0.0.0.0")
        credentials = credentials or Credentials()
        self.headers = credentials.headers(admin=admin)
        self._key_source = ADMIN_KEY if admin or credentials.admin_key else API_KEY
        self.tls = credentials.tls() if parts.scheme == "https" else None
        if self.tls is None and (credentials.ssl_ca_certs or credentials.ssl_certfile):
            raise SetupError(f"The --ssl flags need a --url that begins with https://, not {self.url}.")
        self._opener = build_opener(ProxyHandler({} if self.local else None), HTTPSHandler(context=self.tls))

    def get(self, path: str) -> Any:
        with self._open(Request(self.url + path), QUERY_TIMEOUT_S) as response:
            return json.load(response)

    def post(self, path: str) -> Any:
        with self._open(Request(self.url + path, b""), QUERY_TIMEOUT_S) as response:
            return json.load(response)

    def events(self, path: str, body: dict[str, Any]) -> Generator[Any, None, None]:
        """Post a request and yield its server-sent events. Closing the generator hangs up."""
        request = Request(self.url + path, json.dumps(body).encode(), {"Content-Type": "application/json"})
        with self._open(request, TOKEN_TIMEOUT_S) as response:
            for data in read_events(response):
                if data == DONE:
                    return
                event = json.loads(data)
                if isinstance(event, dict) and "error" in event:
                    raise RefusedError(
                        f"The reply failed: {_error_field(data, 'message') or 'no reason given'}"
                    )
                yield event
        raise SetupError(f"{self.url} hung up before the reply ended.")

    def unexpected(self) -> SetupError:
        return SetupError(f"{self.url} answers, but not as a Splitserve server does. Check --url.")

    def _unreachable(self, cause: BaseException | str) -> SetupError:
        if advice := tls_advice(cause, secure=self.tls is not None):
            return SetupError(f"Cannot talk to {self.url}: {advice}")
        return SetupError(
            f"Nothing answers at {self.url} ({cause}). "
            "Start a server with `splitserve serve`, or name another with --url."
        )

    @contextmanager
    def _open(self, request: Request, timeout_s: float) -> Iterator[HTTPResponse]:
        for name, value in self.headers.items():
            request.add_unredirected_header(name, value)
        try:
            response = self._opener.open(request, timeout=timeout_s)
        except HTTPError as error:
            with error:
                body = error.read()
            reason = _error_field(body, "message") or printable(str(error.reason))
            if error.code == 401:
                reason = f"give a valid key in {self._key_source}."
            elif _error_field(body, "code") == "admin_key_required":
                reason += f" Give this command that key in {ADMIN_KEY}."
            raise RefusedError(f"{request.full_url} answered {error.code}: {reason}") from None
        except OSError as error:
            raise self._unreachable(error.reason if isinstance(error, URLError) else error) from None
        except (HTTPException, ValueError):
            raise self.unexpected() from None
        try:
            with response:
                yield response
        except (OSError, HTTPException):
            raise SetupError(f"{self.url} hung up before the reply ended.") from None
        except ValueError:
            raise self.unexpected() from None


def _error_field(body: bytes, name: str) -> str | None:
    try:
        return printable(str(json.loads(body)["error"][name]))
    except (ValueError, LookupError, TypeError):
        return None
