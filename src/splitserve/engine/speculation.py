"""Puts an engine's drafter together from --speculative-config."""

import time

from splitserve.core.scheduler import Scheduler
from splitserve.core.step import DraftCounts
from splitserve.decode_node.speculation.draft_model import DraftLimits, ModelDrafter
from splitserve.decode_node.speculation.drafter import Drafter
from splitserve.decode_node.speculation.ngram import NgramDrafter
from splitserve.decode_node.speculation.speculator import SpeculationLimits, Speculator
from splitserve.decode_node.speculation.stepper import SpeculativeStepper
from splitserve.engine.role_policy import RolePolicy
from splitserve.engine.runner import ModelRunner
from splitserve.models.checkpoint.checkpoint import Checkpoint
from splitserve.options import EngineOptions


def speculative_stepper(
    checkpoint: Checkpoint,
    options: EngineOptions,
    runner: ModelRunner,
    scheduler: Scheduler,
    role_policy: RolePolicy,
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
    speculator = Speculator(drafter, scheduler, role_policy, limits, counts)
    return SpeculativeStepper(speculator, runner, role_policy, time.perf_counter)
