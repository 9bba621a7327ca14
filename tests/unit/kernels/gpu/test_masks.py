"""Token masks mean the same on every back end."""

import math
import random

import numpy as np
import pytest
import torch

from splitserve.kernels.gpu.backend import TritonKernels
from splitserve.kernels.reference import ReferenceKernels
from splitserve.kernels.sampling import Masks

from .test_sampling import THREE_SLICES, batch_of, random_row


@pytest.fixture
def back_ends(device, cpu):
    return [ReferenceKernels(), cpu, TritonKernels(device, torch.float32)]


def masks_of(allowed, vocabulary):
    """`allowed` maps rows to their tokens. Every bit beyond the vocabulary is set, and must be ignored."""
    flags = np.ones((len(allowed), vocabulary // 32 * 32 + 96), bool)
    for row, tokens in zip(flags, allowed.values(), strict=True):
        row[:vocabulary] = np.isin(np.arange(vocabulary), tokens)
    return Masks(np.array(list(allowed), np.int32), np.packbits(flags, 1, "little").view(np.int32))


def agreed(back_ends, logits, rows, allowed):
    logits = logits.expand(len(rows), -1)
    batch = batch_of(rows)._replace(masks=masks_of(allowed, logits.shape[1]))
    first, *others = (each.sample(logits.contiguous().to(each.device), batch) for each in back_ends)
    for other in others:
        assert other["token_id"].tolist() == first["token_id"].tolist()
        assert other["logprob"] == pytest.approx(first["logprob"], abs=2e-5)
    return first


@pytest.mark.parametrize("vocabulary", [33, THREE_SLICES])
def test_a_mask_is_the_same_as_an_edit_of_each_forbidden_token(back_ends, vocabulary):
    rng = random.Random(vocabulary)
    logits = torch.randn(8, vocabulary, generator=torch.Generator().manual_seed(0)) * 3
    rows = [random_row(rng, vocabulary) for _ in logits]
    allowed = {
        row: rng.sample(range(vocabulary), rng.choice([20, vocabulary // 2])) for row in (1, 2, 4, 5, 7)
    }
    masked = agreed(back_ends, logits, rows, allowed)
    for row, tokens in allowed.items():
        kept = [edit for edit in rows[row]["edits"] if edit[0] in tokens]
        rows[row]["edits"] = kept + [(token, 0, -math.inf) for token in set(range(vocabulary)) - set(tokens)]
    assert masked.tobytes() == ReferenceKernels().sample(logits, batch_of(rows)).tobytes()


def test_a_forbidden_token_never_wins(back_ends):
    logits = torch.full((4200,), math.inf)
    logits[[4127, 4199]] = math.nan
    banned = [(4127, 0, -math.inf), (4199, 0, -math.inf)]
    rows = [
        {"temperature": 0, "edits": [(3, 0, 100)]},
        {"temperature": 1e37, "edits": banned[:1]},
        {"top_k": 2, "top_p": 0.1, "min_p": 1, "edits": banned[:1]},
        {"edits": banned},
        {},
    ]
    allowed = dict.fromkeys(range(4), (4127, 4199)) | {4: ()}
    assert agreed(back_ends, logits, rows, allowed)["token_id"].tolist() == [4127, 4199, 4199, 4127, 0]


def test_masks_that_are_too_narrow_are_refused(back_ends):
    batch = batch_of([{}])._replace(masks=Masks(np.zeros(1, np.int32), np.ones((1, 2), np.int32)))
    for each in back_ends:
        with pytest.raises(ValueError, match="do not cover 1 by 3 words"):
            each.sample(torch.zeros(1, 65, device=each.device), batch)
