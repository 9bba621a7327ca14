"""A `Backend`'s errors as messages, and back."""

import logging

from splitserve.coordinator.backend import (
    LastNodeError,
    OverloadedError,
    ServingError,
    TooLongError,
    UnavailableError,
    UnknownNodeError,
)
from splitserve.coordinator.remote.messages import Failed

log = logging.getLogger(__name__)


def as_message(call: int, error: Exception) -> Failed:
    match error:
        case OverloadedError():
            return Failed(call, "overloaded", str(error), error.retry_after_s, error.worth_retrying)
        case UnavailableError():
            return Failed(call, "unavailable", str(error))
        case TooLongError():
            return Failed(call, "too_long", str(error))
        case UnknownNodeError():
            return Failed(call, "unknown_node", str(error))
        case LastNodeError():
            return Failed(call, "last_node", str(error))
    log.error("A request failed", exc_info=error)
    return Failed(call, "other", "The coordinator failed on this request. Its log has the cause.")


def as_error(failed: Failed) -> Exception:
    if failed.kind == "overloaded":
        return OverloadedError(failed.message, failed.retry_after_s, worth_retrying=failed.worth_retrying)
    kinds: dict[str, type[Exception]] = {
        "unavailable": UnavailableError,
        "too_long": TooLongError,
        "unknown_node": UnknownNodeError,
        "last_node": LastNodeError,
    }
    return kinds.get(failed.kind, ServingError)(failed.message)
