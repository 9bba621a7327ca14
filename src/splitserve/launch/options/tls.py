"""TLS contexts from the --ssl flags, with an error that names the file at fault."""

import os
import ssl
from typing import NoReturn

from splitserve.errors import SetupError


def server_context(
    certfile: str | None, keyfile: str | None, ca_certs: str | None, cert_reqs: int
) -> ssl.SSLContext | None:
    if certfile is None and keyfile is None and ca_certs is None and not cert_reqs:
        return None
    if certfile is None:
        raise SetupError("The other --ssl flags need --ssl-certfile, the server's certificate.")
    if cert_reqs and ca_certs is None:
        raise SetupError("--ssl-cert-reqs needs --ssl-ca-certs, the authority behind clients' certificates.")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.VerifyMode(cert_reqs)
    _present(context, certfile, keyfile)
    if ca_certs is not None:
        _trust(context, ca_certs, "--ssl-ca-certs")
    return context


def client_context(certfile: str | None, keyfile: str | None, ca_certs: str | None) -> ssl.SSLContext:
    """It trusts `ca_certs` if given, and otherwise the system's authorities."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if ca_certs is None:
        context.load_default_certs()
    else:
        _trust(context, ca_certs, "--ssl-ca-certs")
    if certfile is not None:
        _present(context, certfile, keyfile)
    elif keyfile is not None:
        raise SetupError("--ssl-keyfile needs --ssl-certfile, the certificate of that key.")
    return context


def _trust(context: ssl.SSLContext, path: str, flag: str) -> None:
    _check_readable(path, flag)
    try:
        context.load_verify_locations(path)
    except ssl.SSLError:
        raise SetupError(f"{flag} {path} holds no certificate in PEM format.") from None


def _present(context: ssl.SSLContext, certfile: str, keyfile: str | None) -> None:
    # OpenSSL's error does not say which of the two files is bad, so the certificate is tried alone first.
    _trust(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), certfile, "--ssl-certfile")
    holder = f"--ssl-certfile {certfile}" if keyfile is None else f"--ssl-keyfile {keyfile}"
    if keyfile is not None:
        _check_readable(keyfile, "--ssl-keyfile")

    def refuse_to_prompt() -> NoReturn:
        raise SetupError(f"{holder} needs a passphrase. `openssl pkey -in KEY -out NEW` removes it.")

    try:
        context.load_cert_chain(certfile, keyfile, refuse_to_prompt)
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise SetupError(f"{holder} is not the key of the first certificate in {certfile}.") from None
        if error.reason and error.reason.endswith(("TOO_SMALL", "TOO_WEAK")):
            raise SetupError(f"--ssl-certfile {certfile} is too weak for OpenSSL: {error.reason}.") from None
        advice = " Add --ssl-keyfile." if keyfile is None else ""
        raise SetupError(f"{holder} holds no private key in PEM format.{advice}") from None


def _check_readable(path: str, flag: str) -> None:
    if os.path.exists(path) and not os.path.isfile(path):
        raise SetupError(f"{flag} {path} must be a regular file.")
    try:
        open(path, "rb").close()
    except OSError as error:
        raise SetupError(f"Cannot read {flag} {path}: {error.strerror}.") from None
