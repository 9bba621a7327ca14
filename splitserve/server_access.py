"""The keys, certificates and origins that a server's flags ask for."""

import ipaddress
import logging
import os

from coordinator.api.access import Access
from paged_engine.core.errors import SetupError
from splitserve.api_key import KEY_VARIABLE, server_keys
from splitserve.server_options import ServerOptions
from splitserve.tls import server_context

log = logging.getLogger(__name__)


def load_access(server: ServerOptions) -> Access:
    """Quick, so that it can come before the model. Raises `SetupError`."""
    origins, methods, headers = server.allowed_origins or (), server.allowed_methods, server.allowed_headers
    if server.allowed_origins is None and (methods or headers or server.allow_credentials):
        raise SetupError("CORS is off until --allowed-origins names a site, so its other flags need that.")
    if server.allow_credentials and "*" in origins:
        raise SetupError(
            "--allow-credentials with the origin * would let any site act as its visitors. "
            "Name the sites in --allowed-origins."
        )
    return Access(
        keys=server_keys(server.api_key),
        tls=server_context(
            server.ssl_certfile, server.ssl_keyfile, server.ssl_ca_certs, server.ssl_cert_reqs
        ),
        origins=origins,
        methods=("*",) if methods is None else tuple(method.upper() for method in methods),
        headers=("*",) if headers is None else headers,
        credentials=server.allow_credentials,
    )


def export_keys(access: Access) -> None:
    """For child processes to inherit, since any user can read a command line."""
    if access.keys:
        os.environ[KEY_VARIABLE] = " ".join(access.keys)


def warn_of_gaps(server: ServerOptions, access: Access, bound_ip: str) -> None:
    if not ipaddress.ip_address(bound_ip).is_loopback:
        if not access.keys and server.ssl_cert_reqs != 2:
            log.warning(
                "warning: the API listens on %s with no key, so whoever reaches it can use it and drain its "
                "nodes. Set $%s or --api-key.",
                bound_ip,
                KEY_VARIABLE,
            )
        elif access.tls is None:
            log.warning("warning: keys cross the network in the clear. Add --ssl-certfile, or a TLS proxy.")
    if server.ssl_ca_certs and not server.ssl_cert_reqs:
        log.warning("warning: --ssl-ca-certs checks no client until --ssl-cert-reqs is 1 or 2.")
    if server.trust_remote_code:
        log.info("--trust-remote-code has no effect: a model's own code never runs.")
