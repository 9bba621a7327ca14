"""The metrics' names and meanings, in Prometheus's text format.

Labels come from fixed sets or from the present members, so a node that has left takes its series with it.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, get_args

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from splitserve.coordinator.metrics.bottleneck import Kind
from splitserve.coordinator.metrics.histogram import Histogram
from splitserve.coordinator.metrics.observations import Ending, RefusalCause, Route
from splitserve.coordinator.metrics.outcomes import Outcome
from splitserve.coordinator.metrics.totals import NodeTotals, RequestTotals
from splitserve.core.slo import Limit
from splitserve.protocol.messages import Role

Series = Mapping[tuple[str, ...], float]
"""Values by the values of their labels."""

_TRAFFIC = {"foreground": False, "background": True}
_RECOMPUTE_CAUSES = ("failover", "failed_transfer", "evicted")
_NODE_STATES = ("joining", "ready", "draining")
_BLOCK_STATES = ("in_use", "cached", "free", "quarantined")


def exposition(model_name: str, requests: RequestTotals, nodes: NodeTotals, cluster: dict[str, Any]) -> bytes:
    """`cluster` is the body of `GET /cluster`."""
    registry = CollectorRegistry()
    registry.register(_Scrape(model_name, requests, nodes, cluster))
    ProcessCollector(registry=registry)
    return generate_latest(registry)


class _Scrape(Collector):
    def __init__(
        self, model_name: str, requests: RequestTotals, nodes: NodeTotals, cluster: dict[str, Any]
    ) -> None:
        self._model_name = model_name
        self._requests = requests
        self._node_sums = nodes.sums
        self._cluster = cluster

    def collect(self) -> Iterator[Metric]:
        for part in (self._load, self._histograms, self._work, self._faults, self._slo, self._roles):
            yield from part()
        yield from self._revisions()
        yield from self._nodes()
        yield from self._links()

    def _load(self) -> Iterator[Metric]:
        cluster, nodes = self._cluster, self._cluster["nodes"]
        queued: Series = {("foreground",): cluster["queued"], ("background",): cluster["queued_background"]}
        # A sequence in transfer is on two nodes, and the nodes' counts are a heartbeat old.
        placed = max(cluster["requests"] - sum(queued.values()), 0)
        running = min(placed, sum(node["running"] for node in nodes))
        waiting = cluster["queued"] + placed - running
        yield self._gauge("vllm:num_requests_running", "Requests that a node is computing.", running)
        yield self._gauge("vllm:num_requests_waiting", "Requests that wait, save queued background.", waiting)
        yield self._gauge("splitserve:queued_requests", "Requests that no node holds.", queued, "traffic")

        # A prefill node's pool is mostly empty, and would hide that the others are full.
        decoding = [node for node in nodes if node["role"] != "prefill" and not node["spare"]] or nodes
        total = sum(node["blocks"]["total"] for node in decoding)
        held = sum(node["blocks"]["in_use"] + node["blocks"]["quarantined"] for node in decoding)
        yield self._gauge(
            "vllm:kv_cache_usage_perc", "Blocks held on the nodes that decode, 0 to 1.", held / max(total, 1)
        )
        config: Series = {(str(nodes[0]["block_size"]), str(total)): 1} if nodes else {}
        yield self._gauge(
            "vllm:cache_config_info", "The pools of those nodes.", config, "block_size", "num_gpu_blocks"
        )

    def _histograms(self) -> Iterator[Metric]:
        of = self._requests
        for name, meaning, histogram in (
            ("vllm:time_to_first_token_seconds", "From arrival to the first token.", of.ttft),
            ("vllm:request_queue_time_seconds", "From arrival until a node reads the prompt.", of.queue),
            ("vllm:request_prefill_time_seconds", "From then to the first token.", of.prefill),
            ("vllm:request_decode_time_seconds", "From the first token to the last.", of.decode),
            ("vllm:e2e_request_latency_seconds", "From arrival to the end.", of.e2e),
            ("vllm:inter_token_latency_seconds", "Every gap between tokens.", of.gap),
            ("vllm:request_time_per_output_token_seconds", "A request's mean gap.", of.tpot),
            ("splitserve:request_longest_gap_seconds", "A request's longest gap.", of.longest_gap),
            ("splitserve:transfer_time_seconds", "From the first token until all KV landed.", of.transfer),
            ("splitserve:second_token_time_seconds", "From the first token to the second.", of.second_token),
            ("vllm:request_prompt_tokens", "A request's prompt length.", of.prompt_length),
            ("vllm:request_generation_tokens", "A request's output length.", of.output_length),
        ):
            yield self._histogram(name, meaning, histogram)

    def _work(self) -> Iterator[Metric]:
        of, sums, cluster = self._requests, self._node_sums, self._cluster
        for name, meaning, count in (
            ("vllm:prompt_tokens", "Prompt tokens, cached or not.", of.prompt_tokens),
            ("vllm:generation_tokens", "Tokens generated.", of.output_tokens),
            ("vllm:prefix_cache_queries", "Prompt tokens looked for in a cache.", of.prompt_tokens),
            ("vllm:prefix_cache_hits", "Prompt tokens that a cache supplied.", of.cached_tokens),
            ("splitserve:prompt_tokens_computed", "Prompt tokens computed.", sums["prompt_tokens_computed"]),
            ("splitserve:kv_transfer_bytes", "KV sent between nodes.", sums["kv_bytes_sent"]),
            ("splitserve:history_fetches", "Cached prefixes sent to a reader.", cluster["history_fetches"]),
            ("splitserve:moved_sequences", "Sequences moved with their KV.", cluster["moved"]),
            ("vllm:spec_decode_num_drafts", "Times that a sequence had guesses checked.", sums["drafts"]),
            ("vllm:spec_decode_num_draft_tokens", "Guesses checked.", sums["draft_tokens"]),
            ("vllm:spec_decode_num_accepted_tokens", "Guesses that saved a step.", sums["accepted_tokens"]),
        ):
            yield self._counter(name, meaning, count)
        endings, routes = _each(of.endings, get_args(Ending)), _each(of.routes, get_args(Route))
        yield self._counter("vllm:request_success", "Requests that ended.", endings, "finished_reason")
        yield self._counter("splitserve:routes", "Prompts, by where they were read.", routes, "route")

    def _faults(self) -> Iterator[Metric]:
        of, cluster = self._requests, self._cluster
        for name, meaning, count in (
            ("vllm:num_preemptions", "Sequences that lost their blocks.", self._node_sums["preemptions"]),
            ("splitserve:failovers", "Sequences that lost their node.", cluster["failovers"]),
            ("splitserve:failed_transfers", "Sequences that lost their link.", cluster["failed_transfers"]),
            ("splitserve:resumed_sequences", "Sequences that lost their coordinator.", cluster["resumed"]),
        ):
            yield self._counter(name, meaning, count)
        for name, meaning, counts in (
            ("splitserve:recomputes", "Sequences placed again without their KV.", of.recomputes),
            ("splitserve:recomputed_tokens", "The tokens of those sequences.", of.recomputed_tokens),
        ):
            yield self._counter(name, meaning, _each(counts, _RECOMPUTE_CAUSES), "cause")
        refusals: Series = {
            (cause, traffic): of.refusals[cause, background]
            for cause in get_args(RefusalCause)
            for traffic, background in _TRAFFIC.items()
        }
        yield self._counter("splitserve:refusals", "Requests refused with 429.", refusals, "cause", "traffic")

    def _slo(self) -> Iterator[Metric]:
        of, slo = self._requests, self._cluster["slo"] or {}
        outcomes, misses = _each(of.outcomes, get_args(Outcome)), _each(of.missed_limits, get_args(Limit))
        yield self._counter("splitserve:slo_requests", "Requests against their SLO.", outcomes, "outcome")
        yield self._counter("splitserve:slo_misses", "The limits that they broke.", misses, "limit")
        limits: Series = {(name,): ms / 1000 for name in get_args(Limit) if (ms := slo.get(f"{name}_ms"))}
        yield self._gauge("splitserve:slo_limit_seconds", "The server's limits.", limits, "limit")
        target: Series = {(): slo["percentile"] / 100} if slo else {}
        yield self._gauge("splitserve:slo_target_ratio", "The share that should meet them.", target)
        kinds = _each(Counter([self._cluster["bottleneck"]["kind"]]), get_args(Kind))
        yield self._gauge("splitserve:bottleneck", "1 for the present bottleneck.", kinds, "kind")

    def _roles(self) -> Iterator[Metric]:
        cluster = self._cluster
        present = Counter((node["role"], node["state"]) for node in cluster["nodes"])
        nodes: Series = {(r, state): present[r, state] for r in get_args(Role) for state in _NODE_STATES}
        yield self._gauge("splitserve:nodes", "The members.", nodes, "role", "state")
        for name, meaning, by_role in (
            ("splitserve:nodes_wanted", "Nodes that the offered load needs.", cluster["nodes_wanted"]),
            ("splitserve:demand_nodes", "Offered work, in fully busy nodes.", cluster["demand"]),
        ):
            yield self._gauge(name, meaning, _each(by_role, by_role), "role")
        yield self._gauge("splitserve:api_servers", "Separate API processes.", len(cluster["api_servers"]))
        yield self._counter("splitserve:role_switches", "Changes of a node's role.", cluster["role_switches"])

    def _revisions(self) -> Iterator[Metric]:
        totals, present = (
            self._requests.revisions,
            {each["name"]: each for each in self._cluster["revisions"]},
        )
        shares: Series = {(name,): each["share"] for name, each in present.items()}
        yield self._gauge("splitserve:revision_share", "Of new requests, 0 to 1.", shares, "revision")
        for metric, meaning, field in (
            ("splitserve:revision_ready_nodes", "A revision's ready nodes.", "ready_nodes"),
            ("splitserve:revision_nodes_wanted", "Nodes that its share of the load needs.", "nodes_wanted"),
        ):
            nodes: Series = {(name, r): n for name, each in present.items() for r, n in each[field].items()}
            yield self._gauge(metric, meaning, nodes, "revision", "role")
        endings: Series = {(name, e): of.endings[e] for name, of in totals.items() for e in get_args(Ending)}
        yield self._counter(
            "splitserve:revision_requests", "Requests that ended.", endings, "revision", "finished_reason"
        )
        judged: Series = {(name, o): of.outcomes[o] for name, of in totals.items() for o in get_args(Outcome)}
        yield self._counter(
            "splitserve:revision_slo_requests", "Requests against their SLO.", judged, "revision", "outcome"
        )
        tokens: Series = {(name,): of.output_tokens for name, of in totals.items()}
        yield self._counter("splitserve:revision_generation_tokens", "Their output.", tokens, "revision")
        for metric, meaning, field in (
            ("splitserve:revision_time_to_first_token_seconds", "From arrival to the first token.", "ttft"),
            ("splitserve:revision_time_per_output_token_seconds", "A request's mean gap.", "tpot"),
        ):
            family = HistogramMetricFamily(metric, meaning, labels=("model_name", "revision"))
            for name, of in totals.items():
                histogram: Histogram = getattr(of, field)
                family.add_metric((self._model_name, name), histogram.buckets(), histogram.sum)
            yield family

    def _nodes(self) -> Iterator[Metric]:
        nodes = self._cluster["nodes"]
        info: Series = {(node["id"], node["role"], node["state"], node["revision"]): 1 for node in nodes}
        yield self._gauge(
            "splitserve:node_info", "1 for each member.", info, "node", "role", "state", "revision"
        )
        blocks: Series = {(n["id"], state): n["blocks"][state] for n in nodes for state in _BLOCK_STATES}
        yield self._gauge("splitserve:node_kv_blocks", "A node's KV pool.", blocks, "node", "state")
        for name, meaning, field in (
            ("splitserve:node_running_sequences", "Sequences that can run.", "running"),
            ("splitserve:node_waiting_sequences", "Sequences that wait for blocks or KV.", "waiting"),
            ("splitserve:node_backlog_seconds", "Predicted prompt reading queued.", "backlog_s"),
            ("splitserve:node_decode_step_seconds", "Predicted step of its sequences.", "decode_step_s"),
            ("splitserve:node_threads", "CPU threads in use.", "threads"),
        ):
            values: Series = {(node["id"],): node[field] for node in nodes if node[field] is not None}
            yield self._gauge(name, meaning, values, "node")

    def _links(self) -> Iterator[Metric]:
        links = {(link["from"], link["to"], link["transport"]): link for link in self._cluster["links"]}
        labels = "source", "target", "transport"
        up: Series = {ends: link["state"] == "up" for ends, link in links.items()}
        yield self._gauge("splitserve:link_up", "1 if a link works.", up, *labels)
        speeds: Series = {ends: s * 1e9 for ends, link in links.items() if (s := link["gigabytes_per_s"])}
        yield self._gauge("splitserve:link_bytes_per_second", "The speed of its test block.", speeds, *labels)

    def _gauge(self, name: str, meaning: str, values: Series | float, *labels: str) -> Metric:
        return self._fill(GaugeMetricFamily(name, meaning, labels=("model_name", *labels)), values)

    def _counter(self, name: str, meaning: str, values: Series | float, *labels: str) -> Metric:
        return self._fill(CounterMetricFamily(name, meaning, labels=("model_name", *labels)), values)

    def _fill(self, family: GaugeMetricFamily | CounterMetricFamily, values: Series | float) -> Metric:
        for labels, value in values.items() if isinstance(values, Mapping) else [((), values)]:
            family.add_metric((self._model_name, *labels), value)
        return family

    def _histogram(self, name: str, meaning: str, histogram: Histogram) -> Metric:
        family = HistogramMetricFamily(name, meaning, labels=("model_name",))
        family.add_metric((self._model_name,), histogram.buckets(), histogram.sum)
        return family


def _each(counts: Mapping[str, float], names: Iterable[str]) -> Series:
    """A series starts at 0, because `rate()` cannot see the step with which one first appears."""
    return {(name,): counts.get(name, 0) for name in names}
