"""Where a request goes: the few placements worth weighing, and the best of them."""

import heapq
from collections.abc import Callable, Iterator

from coordinator.cache_index import CacheIndex
from coordinator.forecast import Forecast, Outlook, Placement, forecast
from coordinator.links import Link, Links, hands_over
from coordinator.registry import Member
from coordinator.request import Request
from coordinator.settings import ClusterOptions

_SHORTLIST = 2
"""How many nodes are weighed for each reason to choose one, however many the cluster has."""


class _Outlooks(dict[Member, Outlook]):
    def __init__(self, now: float, urgent: bool) -> None:
        super().__init__()
        self._now = now
        self._urgent = urgent

    def __missing__(self, node: Member) -> Outlook:
        outlook = self[node] = Outlook(node, self._now, urgent=self._urgent)
        return outlook


class Router:
    def __init__(self, links: Links, index: CacheIndex, options: ClusterOptions) -> None:
        self._links = links
        self._index = index
        self._adaptive = options.adaptive
        self._in_turn = options.router_mode == "round-robin"

    def weigh(self, request: Request, ready: list[Member], now: float) -> list[Forecast]:
        """The placements that have room for it, best first."""
        nodes = [node for node in ready if request.max_len <= node.info.max_model_len]
        if not nodes:
            return []
        held = self._index.cached_tokens(request, nodes[0].info.block_size)
        holders = [node for node in reversed(held) if node.ready and fits(request, node)][:_SHORTLIST]
        outlooks = _Outlooks(now, request.urgent)
        forecasts: list[Forecast] = []
        for rank, placements in enumerate(self._tiers(request, nodes, [] if self._in_turn else holders)):
            tier = [
                forecast(request, variant, outlooks, held)
                for placement in placements
                for variant in self._with_history(request, placement, held, holders)
            ]
            forecasts += sorted(tier, key=_turn if self._in_turn else _cost)
            if rank and forecasts:
                break
        if all(option.stalls for option in forecasts):  # no wait would bring a better one
            return forecasts
        return [option._replace(breach="tpot") if option.stalls else option for option in forecasts]

    def most_cached(self, request: Request, any_node: Member) -> int:
        return max(self._index.cached_tokens(request, any_node.info.block_size).values(), default=0)

    def prepare_next(self, request: Request, placement: Placement, now: float) -> None:
        """If only a link was missing to fetch this request's history, open it for those that follow."""
        reader = placement.reader
        if self._in_turn or placement.history or request.scored:
            return
        held = self._index.cached_tokens(request, reader.info.block_size)
        holder = next((node for node in reversed(held) if node.ready), None)
        if holder and (held[holder] - placement.cached_tokens) * reader.cost.token_s > 2 * holder.cost.step_s:
            self._links.open(holder, reader, now)

    def _tiers(
        self, request: Request, nodes: list[Member], holders: list[Member]
    ) -> Iterator[list[Placement]]:
        """Those that keep to the roles; those that are taken if none of these will do; the last resorts."""
        if request.recompute_on in nodes:
            yield self._local(request, [request.recompute_on], [])
            return
        active = [node for node in nodes if not node.spare]
        holders = [node for node in holders if not node.spare]
        writers = [node for node in active if node.role != "prefill"]
        prefills = [node for node in active if node.role == "prefill"]
        hosts = writers if self._adaptive else [node for node in writers if node.role == "mixed"]
        if not request.decodes:  # its first token is its last: nothing to hand over
            yield self._local(request, prefills + hosts or writers, holders)
            yield []
        else:
            linked = [node for node in writers if self._has_reader(request, node)]
            usual = self._remote(request, linked, holders) + self._local(request, hosts, holders)
            yield usual if linked or hosts else self._local(request, writers or prefills, holders)
            yield self._local(request, prefills if self._adaptive and writers else [], holders)
        yield self._local(request, [node for node in nodes if node.spare], [])

    def _local(self, request: Request, nodes: list[Member], holders: list[Member]) -> list[Placement]:
        nodes = [node for node in nodes if has_room(node, request)]
        keys = (_last_turn,) if self._in_turn else (_decode_load, _reading_load)
        return [Placement(node) for node in _shortlist(nodes, holders, *keys)]

    def _remote(self, request: Request, writers: list[Member], holders: list[Member]) -> list[Placement]:
        writers = [node for node in writers if has_room(node, request)]
        placements = []
        for writer in _shortlist(writers, holders, _last_turn if self._in_turn else _decode_load):
            links = {link.source: link for link in self._readers_of(request, writer)}
            readers = _shortlist(list(links), holders, _last_turn if self._in_turn else _reading_load)
            placements += [Placement(writer, links[reader]) for reader in readers]
        return placements

    def _has_reader(self, request: Request, writer: Member) -> bool:
        return next(self._readers_of(request, writer), None) is not None

    def _readers_of(self, request: Request, writer: Member) -> Iterator[Link]:
        for link in self._links.usable_into(writer):
            source = link.source
            if source.ready and not source.spare and hands_over(source, writer) and fits(request, source):
                yield link

    def _with_history(
        self, request: Request, placement: Placement, held: dict[Member, int], holders: list[Member]
    ) -> Iterator[Placement]:
        reader = placement.reader
        yield placement._replace(cached_tokens=held.get(reader, 0))
        if request.fetched or request.scored or self._in_turn:
            return
        for holder in holders:
            if held[holder] > held.get(reader, 0) and (link := self._links.usable(holder, reader)):
                yield placement._replace(cached_tokens=held[holder], history=link)
                return


def fits(request: Request, node: Member) -> bool:
    return request.max_len <= node.info.max_model_len


def has_room(node: Member, request: Request) -> bool:
    """Room for the sequences as they are now. If they outgrow the pool, the node preempts the youngest.

    That would break a pace, so sequences that have one are given room to grow.
    """
    info, load, tokens = node.info, node.load, len(request.tokens)
    blocks = info.blocks - (node.stats.blocks.quarantined if node.stats else 0)
    if load.sequences == 0:
        return tokens < blocks * info.block_size
    wanted = load.tokens + tokens + (load.sequences + 1) * info.block_size
    if load.pace_s or request.pace_s:
        wanted += load.expected_tokens // 4 + request.sequences * request.expected_tokens // 2
    return load.sequences < info.max_num_seqs and wanted <= blocks * info.block_size


def way_out(request: Request, links: list[Link]) -> Link | None:
    """Which of a draining node's links a running sequence should take. None means that it should stay."""
    if not request.decodes:
        return None
    links = [link for link in links if link.state != "down" and link.target.ready]
    links = [link for link in links if fits(request, link.target)]
    links = [link for link in links if link.target.role != "prefill"] or links
    usable = (link for link in links if link.state == "up" and has_room(link.target, request))
    return min(usable, key=lambda link: link.target.load.sequences, default=None)


def _shortlist(nodes: list[Member], holders: list[Member], *keys: Callable[[Member], float]) -> list[Member]:
    if len(nodes) <= _SHORTLIST:
        return nodes
    chosen = [node for key in keys for node in heapq.nsmallest(_SHORTLIST, nodes, key=key)]
    return list(dict.fromkeys(chosen + [node for node in holders if node in nodes]))


def _decode_load(node: Member) -> float:
    cost, load = node.cost, node.load
    return (load.sequences + 1) * cost.token_s + load.tokens * (cost.pair_s + cost.read_s)


def _reading_load(node: Member) -> float:
    load = node.load
    return (load.foreground_tokens + 1) * (1 + load.sequences) * node.cost.token_s


def _last_turn(node: Member) -> float:
    return node.load.turn


def _turn(option: Forecast) -> tuple[float, ...]:
    return option.placement.target.load.turn, option.placement.reader.load.turn


def _cost(option: Forecast) -> tuple[float, ...]:
    return option.cost_s, *_turn(option)
