"""Where a request goes: the least loaded node for each phase, once both have room."""

from typing import NamedTuple

from coordinator.links import Link, Links
from coordinator.registry import Member
from coordinator.request import Request

_BACKLOG_STEPS = 2
"""Prompt work queued on a node, in full steps: enough that it never idles, and no more."""


class Placement(NamedTuple):
    target: Member
    link: Link | None = None
    """Its source reads the prompt. With None, the target does."""

    @property
    def reader(self) -> Member:
        return self.link.source if self.link else self.target


def fits(request: Request, node: Member) -> bool:
    return request.max_len <= node.info.max_model_len


def place(request: Request, ready: list[Member], links: Links) -> Placement | None:
    """None means that the request should wait."""
    for placement in _candidates(request, [node for node in ready if fits(request, node)], links):
        reader = placement.reader
        has_time = reader.load.backlog_tokens < _BACKLOG_STEPS * reader.info.max_num_batched_tokens
        if has_time and _has_room(placement.target, len(request.tokens)):
            return placement
    return None


def way_out(request: Request, links: list[Link]) -> Link | None:
    """Which of a draining node's links a running sequence should take. None means that it should stay."""
    if request.max_len - len(request.tokens) == 1:
        return None
    links = [link for link in links if link.state != "down" and link.target.ready]
    links = [link for link in links if fits(request, link.target)]
    links = [link for link in links if link.target.info.role != "prefill"] or links
    usable = (link for link in links if link.state == "up" and _has_room(link.target, len(request.tokens)))
    return min(usable, key=lambda link: link.target.load.sequences, default=None)


def _candidates(request: Request, nodes: list[Member], links: Links) -> list[Placement]:
    """Best first. Nodes keep to their roles while each phase has a node, and a link joins the two."""
    if request.recompute_on in nodes:
        return [Placement(request.recompute_on)]
    if request.max_len - len(request.tokens) == 1:  # its first token is its last: nothing to hand over
        options = [Placement(node) for node in nodes if node.info.role != "decode"]
    else:
        writers = [node for node in nodes if node.info.role != "prefill"]
        options = [
            Placement(writer, link)
            for writer in writers
            for link in links.usable_into(writer)
            if link.source.ready and fits(request, link.source)
        ]
        options += [Placement(writer) for writer in writers if writer.info.role == "mixed"]
        options = options or [Placement(writer) for writer in writers]
    options = options or [Placement(node) for node in nodes]
    return sorted(options, key=lambda p: (p.target.load.sequences, p.reader.load.backlog_tokens))


def _has_room(node: Member, tokens: int) -> bool:
    """Room for the sequences as they are now. If they outgrow the pool, the node preempts the youngest."""
    info, load = node.info, node.load
    blocks = info.blocks - (node.stats.blocks.quarantined if node.stats else 0)
    if load.sequences == 0:
        return tokens < blocks * info.block_size
    wanted = load.tokens + tokens + (load.sequences + 1) * info.block_size
    return load.sequences < info.max_num_seqs and wanted <= blocks * info.block_size
