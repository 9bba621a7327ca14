"""Keeps one tenant's requests from finding, by a cache hit, what another has sent."""

import hashlib
import json

from splitserve.api.pipeline.prepared import PreparedRequest


def scoped(job: PreparedRequest, tenant: str | None) -> PreparedRequest:
    """Every salt is hashed with the tenant, so no `cache_salt` that a client picks leads out of its scope."""
    if tenant is None:
        return job
    chosen = job.prompts[0].params.cache_salt
    salt = {"cache_salt": hashlib.sha256(json.dumps([tenant, chosen]).encode()).hexdigest()}
    return job._replace(prompts=[p._replace(params=p.params.model_copy(update=salt)) for p in job.prompts])
