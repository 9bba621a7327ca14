import asyncio

import pytest

from splitserve.api.coordinator_client.token_stream import MOST_UNREAD_TOKENS, TokenStream
from splitserve.coordinator.errors import ServingError
from splitserve.core.sequence import Token


def test_a_client_that_never_reads_loses_its_stream_after_the_tokens_it_was_owed():
    cancels = []
    stream = TokenStream(lambda _: cancels.append(True))
    for _ in range(MOST_UNREAD_TOKENS):
        stream.put(Token(1), 0)
    assert not cancels
    stream.put(Token(1), 0)
    assert cancels
    assert len(asyncio.run(stream.read())) == MOST_UNREAD_TOKENS + 1
    with pytest.raises(ServingError, match="tokens behind"):
        asyncio.run(stream.read())
