"""A model with no tensors whose every token depends on all the KV it reads, so a wrong block shows."""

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
    def __init__(self, blocks, block_size):
        self.block_size = block_size
        self.pool = [[_UNWRITTEN] * block_size for _ in range(blocks)]

    def run(self, chunks):
        sampled = []
        for chunk in chunks:
            sequence, start, stop = chunk
            values = [value for block in sequence.block_table for value in self.pool[block]][:start]
            for position in range(start, stop):
                values.append(_kv(sequence.tokens[position], values[-1] if values else 0))
                block, slot = divmod(position, self.block_size)
                self.pool[sequence.block_table[block]][slot] = values[-1]
            if chunk.samples:
                sampled.append(_sample(sequence.params.seed, values))
        return sampled
