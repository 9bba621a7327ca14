import socket

import pytest


@pytest.fixture
def dead_url():
    """A port that this test holds, and nothing listens on."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"
