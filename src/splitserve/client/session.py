"""What every client shares: a server's address, an aiohttp session to it, and words for what goes wrong."""

import asyncio
import re
import ssl
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar
from urllib.request import getproxies, proxy_bypass

import aiohttp
from yarl import URL

T = TypeVar("T")

NETWORK_ERRORS = (aiohttp.ClientError, OSError)
QUERY_TIMEOUT_S = 10
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s]*@")


def parse_address(text: str) -> URL | None:
    """It may lack its scheme."""
    try:
        url = URL(text if "://" in text else f"http://{text}")
        valid = url.scheme in ("http", "https") and url.host and url.port and not url.query_string
    except ValueError:
        return None
    return url.with_fragment(None) if valid else None


def open_session(
    url: URL,
    headers: Mapping[str, str],
    tls: ssl.SSLContext | None,
    timeout: aiohttp.ClientTimeout,
    *,
    netrc: bool = False,
    **connector: Any,
) -> aiohttp.ClientSession:
    """For JSON, with no limit on connections. aiohttp drops the key from a redirect to another origin."""
    # A proxy named in the environment cannot reach this machine's loopback.
    local = url.host in ("localhost", "127.0.0.1", "::1", "0.0.0.0")
    proxy = None if local or proxy_bypass(f"{url.host}:{url.port}") else getproxies().get(url.scheme)
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, ssl=tls or True, **connector),
        headers={"content-type": "application/json", **headers},
        timeout=timeout,
        proxy=parse_address(proxy) if proxy else None,
        trust_env=netrc and not local and "authorization" not in headers,  # it refuses to have both
    )


def outside_a_loop(call: Callable[[], T]) -> T:
    """For a call that runs an event loop. In a notebook, this thread has one running already."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(call).result()
    return call()


def describe(error: Exception) -> str:
    """Fit to print and to save: aiohttp's own text may quote a proxy's URL, password and all."""
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return f"the proxy answered {error.status} {error.message:.100}"
    if isinstance(error, aiohttp.ClientConnectorError) and isinstance(error.os_error, ConnectionRefusedError):
        return "connection refused"
    return _URL_CREDENTIALS.sub("", str(error)) or type(error).__name__


def tls_advice(error: Exception, *, secure: bool) -> str | None:
    """What to change, if TLS could be why a first request failed."""
    cause = error.__cause__ or error
    if isinstance(cause, ssl.SSLCertVerificationError):
        return (
            f"its certificate is not trusted ({cause.verify_message.rstrip('.')}). "
            "Use the name that it was issued for, and give a private authority in --ssl-ca-certs."
        )
    if isinstance(cause, ssl.SSLError) and cause.reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
        return "it does not speak TLS. Use http://."
    hung_up = ssl.SSLError | ConnectionResetError | BrokenPipeError | aiohttp.ServerDisconnectedError
    if not (isinstance(error, hung_up) or isinstance(cause, hung_up)):
        return None
    if secure:
        return "it hung up. If it asks for a client's certificate, give --ssl-certfile and --ssl-keyfile."
    return "it hung up. If it serves TLS, use https://."
