"""A model with no tensors whose every token depends on all the KV it reads, so a wrong block shows."""

from functools import partial

from paged_engine.core.sequence import Token

VOCABULARY = 4
_UNWRITTEN = -1


def _kv(token, previous):
    return hash((token, previous))


def _logprob(values):
    return -(hash(tuple(values)) % 1000) / 8


def _sample(seed, choice, values):
    return Token(hash((seed, choice, *values)) % VOCABULARY, _logprob(values))


def _values(prompt, weights):
    values = []
    for token in prompt:
        values.append(_kv(token, values[-1] if values else weights))
    return values


def expected_scores(prompt, weights=0):
    values = _values(prompt, weights)
    return [(token, _logprob(values[:index])) for index, token in enumerate(prompt) if index]


def expected_output(prompt, params, choice=0, weights=0):
    """The (id, logprob) pairs that a sequence must get, however it is served."""
    values, output = _values(prompt, weights), []
    while len(output) < params.max_tokens:
        token = _sample(params.seed, choice, values)
        output.append((token.id, token.logprob))
        if token.id in params.stop_token_ids:
            break
        values.append(_kv(token.id, values[-1]))
    return output


class FakeRunner:
    """Like a device, it runs a launched step late: only when that step is read."""

    def __init__(self, blocks, block_size, weights=0):
        """Another number for `weights` gives other KV, and so other tokens."""
        self._weights = weights
        self.block_size = block_size
        self.pool = [[_UNWRITTEN] * block_size for _ in range(blocks)]
        self._launched = []
        self._picked = {}
        self._guessed = []

    def run(self, chunks):
        self.forward(chunks)
        return self.sample(chunks)()

    def run_ahead(self, chunks, guesses):
        rows = self.run(chunks + guesses)
        self._guessed = rows[len(rows) - len(guesses) :]
        return rows[: len(rows) - len(guesses)]

    def sample_guesses(self, sequences, guesses):
        return [self._guessed[index] for index in guesses]

    def forward(self, chunks):
        self._launched = [
            (chunk, list(chunk.sequence.block_table), list(chunk.sequence.tokens)) for chunk in chunks
        ]

    def sample(self, chunks):
        return partial(self._execute, self._launched, [chunk.scores for chunk in chunks])

    def copy_blocks(self, copies):
        for source, target in copies:
            self.pool[target] = list(self.pool[source])

    def _execute(self, launched, scores):
        picked, rows = {}, []
        for ((sequence, start, stop), table, known), scored in zip(launched, scores, strict=True):
            tokens = known if stop <= len(known) else [*known, self._picked[sequence].id]
            values = [value for block in table for value in self.pool[block]][:start]
            for position in range(start, stop):
                values.append(_kv(tokens[position], values[-1] if values else self._weights))
                block, slot = divmod(position, self.block_size)
                self.pool[table[block]][slot] = values[-1]
            rows += [Token(tokens[position + 1], _logprob(values[: position + 1])) for position in scored]
            if stop == len(tokens) and sequence.scored is None:
                picked[sequence] = _sample(sequence.params.seed, sequence.choice, values)
                rows.append(picked[sequence])
        self._picked = picked
        return rows
