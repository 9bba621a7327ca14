"""Keeps one tenant's requests from finding, by a cache hit, what another has sent."""

import hashlib
import json

from splitserve.api.pipeline.prepared import PreparedRequest


def scoped(prepared: PreparedRequest, tenant: str | None) -> PreparedRequest:
    """Every salt is hashed with the tenant, so no `cache_salt` that a client picks leads out of its scope."""
    if tenant is None:
        return prepared
    chosen = prepared.requests[0].params.cache_salt
    salt = hashlib.sha256(json.dumps([tenant, chosen]).encode()).hexdigest()
    return prepared._replace(requests=[each.with_params(cache_salt=salt) for each in prepared.requests])
