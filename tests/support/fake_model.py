"""A model with no tensors whose every token depends on all the KV it reads, so a wrong block shows."""

from functools import partial

from paged_engine.core.sequence import Token

VOCABULARY = 4
_UNWRITTEN = -1


def _kv(token, previous):
    return hash((token, previous))


def _sample(seed, values):
    return Token(hash((seed, *values)) % VOCABULARY, logprob=-(hash(tuple(values)) % 1000) / 8)


def expected_output(prompt, params):
    """The (id, logprob) pairs that a sequence must get, however it is served."""
    values, output = [], []
    for token in prompt:
        values.append(_kv(token, values[-1] if values else 0))
    while len(output) < params.max_tokens:
        token = _sample(params.seed, values)
        output.append((token.id, token.logprob))
        if token.id in params.stop_token_ids:
            break
        values.append(_kv(token.id, values[-1]))
    return output


class FakeRunner:
    """Like a device, it runs a launched step late: only when that step is read."""

    def __init__(self, blocks, block_size):
        self.block_size = block_size
        self.pool = [[_UNWRITTEN] * block_size for _ in range(blocks)]
        self._launched = []
        self._picked = {}

    def run(self, chunks):
        self.forward(chunks)
        return self.sample(chunks)()

    def forward(self, chunks):
        self._launched = [
            (chunk, list(chunk.sequence.block_table), list(chunk.sequence.tokens)) for chunk in chunks
        ]

    def sample(self, chunks):
        return partial(self._execute, self._launched)

    def _execute(self, launched):
        picked = {}
        for (sequence, start, stop), table, known in launched:
            tokens = known if stop <= len(known) else [*known, self._picked[sequence].id]
            values = [value for block in table for value in self.pool[block]][:start]
            for position in range(start, stop):
                values.append(_kv(tokens[position], values[-1] if values else 0))
                block, slot = divmod(position, self.block_size)
                self.pool[table[block]][slot] = values[-1]
            if stop == len(tokens):
                picked[sequence] = _sample(sequence.params.seed, values)
        self._picked = picked
        return list(picked.values())
