"""Runs a job on the back end, and reads the tokens of all its choices as text."""

import asyncio
from dataclasses import replace

from coordinator.api.job import Job, Usage
from coordinator.api.served_model import ServedModel
from coordinator.api.text_stream import Delta, TextStream
from coordinator.backend import Backend, Generation
from coordinator.terms import Terms
from paged_engine.core.sequence import Token

Read = tuple[int, list[Delta]]
"""A choice's index, and its next deltas."""


class _Choice:
    def __init__(self, index: int, generation: Generation, text: TextStream) -> None:
        self.index = index
        self.generation = generation
        self.text = text
        self.finished = False

    async def read(self) -> Read:
        deltas = []
        for token in await self.generation.read():
            deltas.append(self.text.push(token))
            if deltas[-1].finish_reason is not None:
                # Nodes know nothing of stop strings, and must not keep working while a slow client reads.
                self.generation.close(finished=True)
                self.finished = True
                break
        return self.index, deltas


class JobReader:
    """Call `admit`, then `read` until `finished`, and `close` whatever happens."""

    def __init__(self, job: Job, model: ServedModel, backend: Backend, terms: Terms) -> None:
        self._terms = terms
        self._job = job
        self._model = model
        self._backend = backend
        self._generations: list[Generation] = []
        self._choices: list[_Choice] = []
        self._cache_reports: list[Generation] = []
        """For each prompt, the first sequence that read it."""
        self._unfinished = 0
        self._pumps: list[asyncio.Task[None]] = []
        # Bounded, so that a slow client's tokens pile up where they are counted.
        self._reads: asyncio.Queue[Read | Exception] = asyncio.Queue(self.choice_count)

    @property
    def choice_count(self) -> int:
        return sum(prompt.params.n for prompt in self._job.prompts)

    @property
    def finished(self) -> bool:
        return self._unfinished == 0

    @property
    def revision(self) -> str | None:
        """Once admitted, unless the job needs no node."""
        return self._generations[0].revision if self._generations else None

    async def admit(self) -> None:
        """Scoring ends first, so that generating finds the prompt in the cache."""
        scored = await self._score()
        index = 0
        for number, (ids, params, generates) in enumerate(self._job.prompts):
            generations = await self._backend.submit(ids, params, self._terms) if generates else []
            self._keep(generations)
            self._cache_reports += [] if number in scored else generations[:1]
            for choice, generation in enumerate(generations, index):
                self._choices.append(_Choice(choice, generation, TextStream(self._model, params)))
            index += params.n
        self._unfinished = len(self._choices)
        if self._unfinished > 1:
            self._pumps = [asyncio.create_task(self._pump(choice)) for choice in self._choices]

    async def read(self) -> list[Read]:
        if self._pumps:
            reads = [await self._reads.get()]
            reads += [self._reads.get_nowait() for _ in range(self._reads.qsize())]
        else:
            reads = [await self._choices[0].read()]
        whole = []
        for read in reads:
            if isinstance(read, Exception):
                raise read
            whole.append(read)
            self._unfinished -= read[1][-1].finish_reason is not None
        return whole

    def usage(self) -> Usage:
        return Usage(
            sum(len(prompt.ids) for prompt in self._job.prompts),
            sum(generation.cached_tokens for generation in self._cache_reports),
            sum(choice.text.token_count for choice in self._choices),
        )

    def close(self) -> None:
        for pump in self._pumps:
            pump.cancel()
        for generation in self._generations:
            generation.close()

    def _keep(self, generations: list[Generation]) -> None:
        """The rest of the job follows its first sequence to that revision."""
        if generations and not self._generations:
            self._terms = replace(self._terms, revision=generations[0].revision)
        self._generations += generations

    async def _pump(self, choice: _Choice) -> None:
        try:
            while not choice.finished:
                await self._reads.put(await choice.read())
        except Exception as error:
            await self._reads.put(error)

    async def _score(self) -> set[int]:
        reading = {}
        for number, (ids, params, _) in enumerate(self._job.prompts):
            if params.prompt_logprobs is None:
                continue
            if len(ids) == 1:
                self._job.reply.take_scores(number, [])
                continue
            self._keep([await self._backend.score(ids, params, self._terms)])
            reading[number] = self._generations[-1]
        if reading:
            all_scores = await asyncio.gather(*map(_read_to_end, reading.values()), return_exceptions=True)
            for number, scores in zip(reading, all_scores, strict=True):
                if isinstance(scores, BaseException):
                    raise scores
                self._job.reply.take_scores(number, scores)
        return set(reading)


async def _read_to_end(generation: Generation) -> list[Token]:
    tokens = await generation.read()
    while tokens[-1].finish_reason is None:
        tokens += await generation.read()
    return tokens
