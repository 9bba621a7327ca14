"""A request's own latency limits, from the headers that llm-d's gateways send."""

from starlette.datastructures import Headers

from splitserve.core.slo import Slo
from splitserve.text.errors import RequestError

SLO_HEADERS = ("x-llm-d-slo-ttft-ms", "x-llm-d-slo-tpot-ms", "x-llm-d-slo-itl-ms")


def slo_of(headers: Headers) -> Slo:
    return Slo(*(_limit_s(name, headers.get(name)) for name in SLO_HEADERS))


def _limit_s(name: str, text: str | None) -> float | None:
    """To those gateways, 0 means no limit."""
    try:
        milliseconds = float(text or 0)
    except ValueError:
        milliseconds = -1
    if not (milliseconds == 0 or 0.001 <= milliseconds <= 1e9):
        raise RequestError(f"The header {name} must be 0, or milliseconds from 0.001 to 1e9.", param=name)
    return milliseconds / 1000 or None
