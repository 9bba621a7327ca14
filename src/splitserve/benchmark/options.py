"""The settings of a benchmark, named as in `vllm bench serve`, and of a comparison."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field, ValidationInfo, field_validator

from splitserve.coordinator.options import SloOptions
from splitserve.errors import SetupError
from splitserve.launch.options.flags import Options
from splitserve.traces.options import TraceOptions

COMPARED = ("ttft", "tpot", "itl", "e2el")
LIMITS = ("ttft", "ttst", "tpot", "itl", "e2el")
METRICS = (*LIMITS, "client_queue_time")


class LoadOptions(TraceOptions):
    base_url: str | None = Field(default=None, description="The server's address, for --host and --port.")
    host: str = Field(default="127.0.0.1", description="The server's host.")
    port: int = Field(default=8000, ge=1, le=65535, description="The server's port.")
    backend: Literal["openai", "vllm", "openai-chat"] = Field(
        default="openai", description="openai and vllm send completions; openai-chat sends chats."
    )
    endpoint: str | None = Field(default=None, description="The route. Default: that of --backend.")
    api_key: str | None = Field(
        default=None, repr=False, description="Default: $OPENAI_API_KEY, or else $SPLITSERVE_API_KEY."
    )
    header: dict[str, str] = Field(default={}, repr=False)
    insecure: bool = Field(default=False, description="Accept any TLS certificate.")
    ssl_ca_certs: str | None = Field(
        default=None, description="Trust these PEM certificates, in place of the system's."
    )
    ssl_certfile: str | None = Field(default=None, description="A certificate, for a server that asks.")
    ssl_keyfile: str | None = Field(default=None, description="Its private key, if not in the same file.")
    model: str | None = Field(default=None, description="Default: the first that the server lists.")
    served_model_name: str | None = Field(default=None, description="The name in requests, if not --model.")
    tokenizer: str | None = Field(default=None, description="A model id or folder. Default: the model's.")

    dataset_name: Literal["random", "sharegpt", "burstgpt"] = Field(
        default="random", description="Where lengths come from, without --trace or --workload."
    )
    dataset_path: str | None = Field(default=None, description="The file of sharegpt or burstgpt.")
    num_prompts: int | None = Field(
        default=None,
        ge=1,
        le=10**7,
        description="Requests to time. Default: all of a trace; 200 of a named workload or for a search; "
        "else 4 x --max-concurrency, and at least 16.",
    )
    random_input_len: int = Field(default=1024, ge=1, description="Tokens of a prompt. Also --input-len.")
    random_output_len: int = Field(default=128, ge=1, description="Tokens of a reply. Also --output-len.")
    random_range_ratio: float = Field(
        default=0.0, ge=0, lt=1, description="Both lengths vary by up to this share, either way."
    )
    random_prefix_len: int = Field(default=0, ge=0, description="Shared tokens put before every prompt.")
    text_prompts: bool = Field(default=False, description="Send completions' prompts as text, not as ids.")
    seed: int | None = Field(
        default=None, ge=0, description="Repeat a run. Default: seed 0's lengths and arrivals, new prompts."
    )

    request_rate: float | None = Field(
        default=None,
        gt=0,
        allow_inf_nan=True,
        description="Mean requests a second. Default: a trace's own timing; 1 for a named workload; "
        "else inf, which sends all at once.",
    )
    max_concurrency: int | None = Field(default=None, ge=1, description="Most requests in flight.")
    num_warmups: int = Field(default=1, ge=0, description="Untimed requests to send first.")
    ready_check_timeout_sec: float = Field(default=0, ge=0, description="Wait this long for the server.")
    request_timeout_sec: float = Field(default=600, gt=0, description="Fail a request silent for this long.")

    ignore_eos: bool = Field(default=True, description="Ask for replies of full length, and fail the rest.")


class SamplingOptions(Options):
    temperature: float | None = Field(default=None, description="Default: the server's.")
    top_p: float | None = Field(default=None, description="Default: the server's.")
    top_k: int | None = Field(default=None, description="Default: the server's.")
    min_p: float | None = Field(default=None, description="Default: the server's.")
    frequency_penalty: float | None = Field(default=None, description="Default: the server's.")
    presence_penalty: float | None = Field(default=None, description="Default: the server's.")
    repetition_penalty: float | None = Field(default=None, description="Default: the server's.")
    logprobs: int | None = Field(default=None, ge=0, description="Log-probabilities to ask for a token.")


class BenchOptions(SloOptions, SamplingOptions, LoadOptions):
    find_max_rate: bool = Field(default=False, description="Search for the highest rate that meets the SLO.")
    rate_tolerance: float = Field(
        default=5, gt=0, description="End the search at a met and a missed rate this many percent apart."
    )
    max_trials: int = Field(default=12, ge=1, le=50, description="End the search after this many rates.")

    extra_body: dict[str, Any] = Field(default={})
    goodput: dict[str, float] = Field(default={})
    percentile_metrics: tuple[str, ...] = Field(default=LIMITS, min_length=1)
    metric_percentiles: tuple[float, ...] = (99.0,)
    label: str | None = Field(default=None, description="A name for the result.")
    metadata: dict[str, str] = Field(default={})
    disable_tqdm: bool = Field(default=False, description="Show no progress bar.")
    output: str | None = Field(default=None, description="Write the result to this JSON file.")
    save_result: bool = Field(default=False, description="Write the result to a file named after the run.")
    result_dir: str | None = Field(default=None, description="The folder for --save-result.")
    result_filename: str | None = Field(default=None, description="The file for --save-result.")
    append_result: bool = Field(default=False, description="Add the result to that file as one more line.")
    save_detailed: bool = Field(default=False, description="Put every request's timings in the result.")

    @property
    def chat(self) -> bool:
        return self.backend == "openai-chat" or (self.endpoint or "").rstrip("/").endswith("chat/completions")

    @property
    def percentiles(self) -> tuple[float, ...]:
        """Unless they are chosen, that of the SLO is among them."""
        chosen = "metric_percentiles" in self.model_fields_set
        if chosen or not (self.workload or self.find_max_rate or self.slo_limits_ms):
            return self.metric_percentiles
        return tuple(sorted({self.slo_percentile, *self.metric_percentiles}))

    @property
    def slo_limits_ms(self) -> dict[str, float]:
        limits = {"ttft": self.slo_ttft_ms, "tpot": self.slo_tpot_ms, "itl": self.slo_itl_ms}
        return {name: limit for name, limit in limits.items() if limit}

    @field_validator("header", "metadata", mode="before")
    @classmethod
    def _pairs(cls, given: Any, info: ValidationInfo) -> Any:
        if isinstance(given, Mapping):
            return given
        pairs = [item.partition("=") for item in _items(given)]
        if not all(name.strip() and equals for name, equals, _ in pairs):
            raise SetupError(f"--{info.field_name} takes KEY=VALUE pairs.")
        return {name.strip(): value.strip() for name, _, value in pairs}

    @field_validator("goodput", mode="before")
    @classmethod
    def _limits(cls, given: Any) -> dict[str, float]:
        items = [f"{k}:{v}" for k, v in given.items()] if isinstance(given, Mapping) else _items(given)
        limits = {}
        for item in _words(items):
            name, _, value = item.partition(":")
            limits[name] = _number(value)
            if name not in LIMITS or not 0 <= limits[name] < math.inf:
                raise SetupError(
                    f"--goodput {item}: give NAME:MILLISECONDS, where NAME is one of {', '.join(LIMITS)}."
                )
        return limits

    @field_validator("percentile_metrics", mode="before")
    @classmethod
    def _metrics(cls, given: Any) -> list[str]:
        names = _words(_items(given))
        if unknown := [name for name in names if name not in METRICS]:
            raise SetupError(f"--percentile-metrics {unknown[0]}: choose from {', '.join(METRICS)}.")
        return names

    @field_validator("metric_percentiles", mode="before")
    @classmethod
    def _percentiles(cls, given: Any) -> list[float]:
        words = _words(_items(given))
        if wrong := [word for word in words if not 0 <= _number(word) <= 100]:
            raise SetupError(f"--metric-percentiles {wrong[0]}: give numbers from 0 to 100, as in 50,95,99.")
        return [float(word) for word in words]

    @field_validator("extra_body", mode="before")
    @classmethod
    def _json_object(cls, given: Any) -> Any:
        try:
            body = json.loads(given) if isinstance(given, str) else given
            json.dumps(body, allow_nan=False)
        except (TypeError, ValueError):
            body = None
        if not isinstance(body, dict):
            raise SetupError("""--extra-body takes a JSON object, such as '{"priority": 1}'.""")
        return body


class CompareOptions(Options):
    threshold: float = Field(default=10, ge=0, description="By how many percent a figure may worsen.")
    percentile: float = Field(default=95, gt=0, lt=100, description="The percentile of latency to judge.")
    metrics: tuple[str, ...] = Field(default=COMPARED, description="The latencies to judge.")
    confidence: float = Field(default=95, ge=50, le=99.9, description="Of the intervals, in percent.")
    output: str | None = Field(default=None, description="Write the comparison to this JSON file.")

    @field_validator("metrics", mode="before")
    @classmethod
    def _metrics(cls, given: Any) -> list[str]:
        names = _words(_items(given))
        if not names or not set(names) <= set(COMPARED):
            raise SetupError(f"--metrics {','.join(names)}: choose from {', '.join(COMPARED)}.")
        return names


def _items(given: Any) -> list[str]:
    return [str(item) for item in given] if isinstance(given, list | tuple) else [str(given)]


def _words(items: list[str]) -> list[str]:
    return re.findall(r"[^,\s]+", " ".join(items))


def _number(text: str) -> float:
    """NaN, which no range holds, for what is not a number."""
    try:
        return float(text)
    except ValueError:
        return math.nan
