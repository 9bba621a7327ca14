"""Puts an engine's drafter together from --speculative-config."""

import time

from decode_node.speculation.draft_model import DraftLimits, ModelDrafter
from decode_node.speculation.drafter import Drafter
from decode_node.speculation.ngram import NgramDrafter
from decode_node.speculation.speculator import SpeculationLimits, Speculator
from decode_node.speculation.stepper import SpeculativeStepper
from paged_engine.checkpoint import Checkpoint
from paged_engine.core.scheduler import Scheduler
from paged_engine.core.step import DraftCounts
from paged_engine.options import EngineOptions
from paged_engine.runner import ModelRunner
from splitserve.duty import Duty


def speculative_stepper(
    checkpoint: Checkpoint,
    options: EngineOptions,
    runner: ModelRunner,
    scheduler: Scheduler,
    duty: Duty,
    counts: DraftCounts,
) -> SpeculativeStepper:
    config = options.speculative_config
    assert config is not None
    drafter: Drafter = NgramDrafter(*config.lookup)
    if checkpoint.draft and (draft := runner.draft):
        vocabulary = min(checkpoint.config.vocab_size, checkpoint.draft.config.vocab_size)
        room = DraftLimits(options.block_size, draft.limits.tokens, draft.limits.longest_context, vocabulary)
        drafter = ModelDrafter(draft, room, draft.weight_bytes / (runner.weight_bytes - draft.weight_bytes))
    limits = SpeculationLimits(config.most_tokens, runner.limits.chunks, config.adaptive)
    speculator = Speculator(drafter, scheduler, duty, limits, counts)
    return SpeculativeStepper(speculator, runner, duty, time.perf_counter)
