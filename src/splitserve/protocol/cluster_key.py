"""The cluster's shared key, and ZeroMQ's CURVE under it.

Both key pairs, a listener's and a dialler's, follow from the one secret. So each end proves to the other that
it holds the secret, and every connection is encrypted under keys of its own.
"""

import codecs
import contextlib
import hashlib
import hmac
import threading

import zmq
from zmq.utils import z85

from splitserve.errors import SetupError
from splitserve.protocol.user_key import user_key

SHORTEST_KEY_BYTES = 16
_LONGEST_FILE_BYTES = 1 << 16
_MAKE_ONE = "`openssl rand -hex 32 > cluster.key` makes one"


def read_key(path: str | None) -> bytes | None:
    """The file's bytes, less what an editor or a shell may add. No error shows any of them."""
    if path is None:
        return None
    try:
        with open(path, "rb") as file:
            data = file.read(_LONGEST_FILE_BYTES + 1)
    except OSError as error:
        raise SetupError(f"Cannot read --cluster-key-file {path}: {error.strerror}.") from error
    if len(data) > _LONGEST_FILE_BYTES:
        raise SetupError(f"--cluster-key-file {path} is too large to be a key. {_MAKE_ONE}.")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        with contextlib.suppress(UnicodeError):
            data = data.decode("utf-16").encode()
    key = data.removeprefix(codecs.BOM_UTF8).strip()
    if len(key) < SHORTEST_KEY_BYTES:
        raise SetupError(
            f"--cluster-key-file {path} holds {len(key)} bytes, and a key needs at least "
            f"{SHORTEST_KEY_BYTES}. {_MAKE_ONE}."
        )
    return key


def key_needed(subject: str) -> SetupError:
    return SetupError(
        f"{subject} is beyond loopback, which needs the cluster's key. Add --cluster-key-file FILE, "
        f"with the same file on every host; {_MAKE_ONE}."
    )


def stretch(key: bytes, purpose: bytes) -> bytes:
    """64 bytes for a handshake. A recorded one lets guesses be tried offline, so each is made costly."""
    return hashlib.scrypt(key, salt=purpose, n=1 << 14, r=8, p=1, dklen=64)


class Curve:
    """Secures sockets under a key, or else under this user's own."""

    def __init__(self, key: bytes | None) -> None:
        if not zmq.has("curve"):
            raise SetupError("Splitserve needs a ZeroMQ with CURVE. pyzmq's wheels have it.")
        seed = stretch(key or user_key(), b"splitserve cluster key")
        self._listener, self._dialler = z85.encode(seed[:32]), z85.encode(seed[32:])

    def guard(self, socket: "zmq.Socket[bytes]") -> None:
        """Admit only diallers that hold the key. Call it before binding, on one socket of a context."""
        # Without a ZAP handler, ZeroMQ admits any client that knows the listener's public key.
        requests = socket.context.socket(zmq.REP)
        requests.linger = 0
        requests.bind("inproc://zeromq.zap.01")
        admitted = z85.decode(zmq.curve_public(self._dialler))
        threading.Thread(target=_check_clients, args=(requests, admitted), name="zap", daemon=True).start()
        socket.zap_domain = b"splitserve"
        socket.curve_secretkey = self._listener
        socket.curve_server = True

    def present(self, socket: "zmq.Socket[bytes]") -> None:
        """Call it before connecting."""
        socket.curve_serverkey = zmq.curve_public(self._listener)
        socket.curve_publickey = zmq.curve_public(self._dialler)
        socket.curve_secretkey = self._dialler


def _check_clients(requests: "zmq.Socket[bytes]", admitted: bytes) -> None:
    """Answers ZAP requests until the context ends."""
    with requests, contextlib.suppress(zmq.ContextTerminated):
        while True:
            version, number, _domain, _address, _route, mechanism, *credentials = requests.recv_multipart()
            known = mechanism == b"CURVE" and hmac.compare_digest(b"".join(credentials), admitted)
            requests.send_multipart([version, number, b"200" if known else b"400", b"", b"", b""])
