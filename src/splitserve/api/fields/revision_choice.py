"""A request's own choice of revision, and the operator's weights, as HTTP spells them."""

from starlette.datastructures import Headers

from splitserve.coordinator.membership.revisions import NAME_RULE, is_name, name_of
from splitserve.text.errors import RequestError

REVISION_HEADER = "x-splitserve-revision"

_MOST_WEIGHTS = 64
_HEAVIEST = 1e9


def revision_of(headers: Headers) -> str | None:
    name = headers.get(REVISION_HEADER) or None
    if name and not is_name(name):
        raise RequestError(f"The header {REVISION_HEADER} must be {NAME_RULE}.", param=REVISION_HEADER)
    return name


def revision_headers(revision: str | None) -> list[tuple[bytes, bytes]]:
    """Of the response."""
    return [(REVISION_HEADER.encode(), name_of(revision).encode())] if revision else []


def parse_weights(text: str | None) -> dict[str, float]:
    """`auto` is no weights."""
    if text == "auto":
        return {}
    if not text:
        raise _refusal("The query must have 'weights', as in default:95,v2:5, or auto.")
    weights: dict[str, float] = {}
    for name, _, number in (item.partition(":") for item in text.split(",")):
        if not is_name(name):
            raise _refusal(f"{name!r:.80} is not a revision's name, which is {NAME_RULE}.")
        if name in weights:
            raise _refusal(f"{name} is given twice.")
        weights[name] = _weight(name, number)
    if len(weights) > _MOST_WEIGHTS:
        raise _refusal(f"At most {_MOST_WEIGHTS} revisions can have a weight.")
    return weights


def _weight(name: str, text: str) -> float:
    try:
        weight = float(text)
    except ValueError:
        weight = -1
    if not 0 <= weight <= _HEAVIEST:
        raise _refusal(f"The weight of {name} must be a number from 0 to 1e9, not {text!r:.40}.")
    return weight


def _refusal(message: str) -> RequestError:
    return RequestError(message, param="weights")
