"""Runners on pools full of NaN, and a scheduler that drives them with or without overlap."""

import contextlib
import random

import torch

from splitserve.core.block_pool import BlockPool
from splitserve.core.cost_model import CostModel
from splitserve.core.sampling_params import SamplingParams
from splitserve.core.scheduler import Scheduler
from splitserve.core.sequence import Sequence
from splitserve.core.stepping import OverlappedStepper, PlainStepper
from splitserve.decode_node.policy import DecodePolicy
from splitserve.engine.loader import load_runner
from splitserve.models.checkpoint.checkpoint import Checkpoint
from splitserve.options import EngineOptions

from .tiny_models import TOKENIZER_SIZE

BLOCKS = 24
SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 24, "max_model_len": 128, "threads": 1}
PENALTIES = {"repetition_penalty": 1.3, "frequency_penalty": 1.0, "presence_penalty": 0.5}


def load(folder, back_end=None, record=None, **options):
    options = EngineOptions(model=str(folder), **SMALL | options)
    return load_runner(Checkpoint.open(options), options, lambda _: None, back_end, record)


@contextlib.contextmanager
def attached(folder, back_end=None, record=None, **options):
    """Yields the runner, not yet warm, and its pool as [block, byte]."""
    with contextlib.closing(load(folder, back_end, record, **options)) as runner:
        pool = torch.full((BLOCKS, runner.block_bytes), 0xFF, dtype=torch.uint8, device=runner.device)
        runner.attach(pool.view(-1))
        yield runner, pool


def sequence(number, length, block_table=(), **params):
    prompt = random.Random(number).choices(range(TOKENIZER_SIZE), k=length)
    params = SamplingParams(seed=number, logprobs=2, **params)
    return Sequence(number, number, params, prompt, length, block_table=list(block_table))


def generate(runner, sequences, *, overlap, blocks=BLOCKS, max_tokens=SMALL["max_num_batched_tokens"]):
    policy = DecodePolicy.mixed(CostModel(1e-3, 1e-6, 1e-9))
    scheduler = Scheduler(BlockPool(blocks, 16), policy, max_num_seqs=4, max_tokens=max_tokens)
    stepper = OverlappedStepper(runner, scheduler) if overlap else PlainStepper(runner)
    outputs = {each: [] for each in sequences}

    def complete(chunks, sampled):
        for each, token, _ in scheduler.complete(chunks, sampled):
            outputs[each].append(token)

    for each in sequences:
        scheduler.add(each)
    while scheduler.sequences or stepper.in_flight:
        stepper.advance(scheduler.plan().chunks, complete)
    return list(outputs.values())
