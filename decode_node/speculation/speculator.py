"""Adds guesses to a planned step, and turns those that were right into further steps.

A guess is one more row of the forward pass, exactly as the next step would have computed it. Its logits are
sampled only once the token before it has been sampled and found to be the guess. So the sampler, the grammar
and the scheduler see an ordinary run of steps, and never learn of a wrong guess.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

from splitserve.core.cost_model import CostModel, Work
from splitserve.core.policy import LONGEST_STEP_S, step_limit_s
from splitserve.core.scheduler import Scheduler
from splitserve.core.sequence import Sequence
from splitserve.core.step import Chunk, DraftCounts, StepOutput, Verifier
from splitserve.decode_node.speculation.drafter import Drafter, Drafts
from splitserve.decode_node.speculation.lengths import Acceptance, DraftBudget, DraftCandidate

_LEARNING = 0.15
_FORGETTING = 0.002
"""For each step without guesses. A drafter that was timed on a busy machine is tried again in the end."""


class SpeculationLimits(NamedTuple):
    tokens: int
    """Most guesses for one sequence."""
    rows: int
    """Most sequences and guesses in a step."""
    adaptive: bool = True
    """If not, it guesses all that it may, whether or not that pays."""


@dataclass(slots=True)
class SpeculativeStep:
    chunks: list[Chunk]
    drafts: Drafts = field(default_factory=dict)
    """Those that are free may be longer than what is checked."""
    guesses: list[Chunk] = field(default_factory=list)
    """One-token chunks of copies of the sequences, on the same blocks."""
    rows: dict[Sequence, range] = field(default_factory=dict)
    """Where each sequence's are in `guesses`."""

    @property
    def passes(self) -> int:
        return max(map(len, self.rows.values()), default=0)


class Speculator:
    """A draft needs the last token on the host, so its steps never overlap."""

    def __init__(self, drafter: Drafter, scheduler: Scheduler, limits: SpeculationLimits) -> None:
        self._drafter = drafter
        self._scheduler = scheduler
        self._limits = limits
        self.counts = DraftCounts()
        self._acceptances: WeakKeyDictionary[Sequence, Acceptance] = WeakKeyDictionary()
        self.pass_share = drafter.pass_share

    def propose(self, chunks: list[Chunk], cost: CostModel) -> SpeculativeStep:
        """A step that prefills has no arithmetic to spare, and gets no guesses."""
        step, limits = SpeculativeStep(chunks), self._limits
        budget = DraftBudget(work := Work.of(chunks), cost, self.pass_share)
        if work.tokens > len(chunks) or (limits.adaptive and not budget.could_pay):
            return step
        most = {
            sequence: min(limits.tokens, (sequence.params.max_tokens or 0) - sequence.output_len - 1)
            for sequence in (chunk.sequence for chunk in chunks if chunk.samples)
            if not sequence.ends_with_next_token
        }
        if self._drafter.pass_share:
            counts = self._reserve(self._choose(most, budget, limits.rows - len(chunks)))
            step.drafts = self._drafter.draft(counts)
            for sequence in most.keys() - counts.keys():
                self._acceptance(sequence).hope()
        else:
            step.drafts = self._drafter.draft(most)
            most = {sequence: len(draft) for sequence, draft in step.drafts.items()}
            counts = self._reserve(self._choose(most, budget, limits.rows - len(chunks)))
        for sequence, count in counts.items():
            first, known = len(step.guesses), len(sequence.tokens)
            draft = step.drafts.get(sequence, [])[:count]
            for depth in range(1, len(draft) + 1):
                copy = replace(sequence, tokens=sequence.tokens + draft[:depth])
                step.guesses.append(Chunk(copy, known + depth - 1, known + depth))
            step.rows[sequence] = range(first, len(step.guesses))
        return step

    def verify(self, step: SpeculativeStep, runner: Verifier) -> Iterator[StepOutput]:
        """As `Stepper.run`: the planned step, and then one more for each depth of right guesses."""
        chunks, going = step.chunks, list(step.drafts)
        sampled = runner.run_ahead(chunks, step.guesses)
        for depth in range(step.passes + 1):
            self._drafter.follow(chunks)
            yield chunks, sampled
            sat_out = {chunk.sequence for chunk in chunks if chunk.samples}  # or it would have a token more
            going = [each for each in going if each not in sat_out and self._was_right(step, each, depth)]
            if not going:
                break
            self.counts.accepted_tokens += len(going)
            chunks = [Chunk(sequence, sequence.computed, sequence.computed + 1) for sequence in going]
            sampled = runner.sample_guesses(going, [step.rows[sequence][depth] for sequence in going])
        self.counts.drafts += sum(map(bool, step.rows.values()))
        self.counts.draft_tokens += len(step.guesses)
        pool = self._scheduler.pool
        for sequence in step.rows:
            needed = pool.blocks_for(len(sequence.tokens))
            pool.release(sequence.block_table[needed:])
            del sequence.block_table[needed:]

    def observe(self, step: SpeculativeStep, drafting_s: float, cost: CostModel) -> None:
        """Learn from the time that `propose` took what a pass of the drafter costs."""
        if step.passes and self.pass_share:
            expected_s = step.passes * self.pass_share * cost.seconds(Work.of(step.chunks))
            self.pass_share *= min(max(drafting_s / expected_s, 0.5), 2) ** _LEARNING
        else:
            self.pass_share += _FORGETTING * (self._drafter.pass_share - self.pass_share)

    def _was_right(self, step: SpeculativeStep, sequence: Sequence, depth: int) -> bool:
        """And so has a row of logits that the sequence can go on from."""
        draft = step.drafts[sequence]
        if depth == len(draft):
            return False
        right = sequence.tokens[-1] == draft[depth]
        self._acceptance(sequence).record(right)
        return right and bool(sequence.block_table) and depth < len(step.rows.get(sequence, ()))

    def _choose(self, most: dict[Sequence, int], budget: DraftBudget, rows: int) -> dict[Sequence, int]:
        if not self._limits.adaptive:
            counts = {}
            for sequence, count in most.items():
                counts[sequence] = min(count, rows)
                rows -= counts[sequence]
            return counts
        max_step_s = self._scheduler.max_step_s(budget.plain_s)
        if max_step_s and max_step_s < budget.plain_s:  # which only speculation could still meet
            max_step_s = None
        candidates = [DraftCandidate(s, self._acceptance(s).rate, count) for s, count in most.items()]
        return budget.spend(candidates, rows, step_limit_s(budget.plain_s, LONGEST_STEP_S, max_step_s))

    def _reserve(self, counts: dict[Sequence, int]) -> dict[Sequence, int]:
        """Guesses borrow available blocks for the length of the step. They evict no sequence."""
        pool, granted = self._scheduler.pool, {}
        for sequence, count in counts.items():
            known, table = len(sequence.tokens), sequence.block_table
            table += pool.allocate(min(pool.blocks_for(known + count) - len(table), pool.available))
            if room := min(count, len(table) * pool.block_size - known):
                granted[sequence] = room
        return granted

    def _acceptance(self, sequence: Sequence) -> Acceptance:
        if (acceptance := self._acceptances.get(sequence)) is None:
            acceptance = self._acceptances[sequence] = Acceptance()
        return acceptance
