import socket

import pytest

from support.scripted_coordinator import ApiServer, ScriptedCoordinator, load_served_model


@pytest.fixture(scope="session")
def scripted_server():
    with ApiServer(load_served_model(), ScriptedCoordinator()) as server:
        yield server


@pytest.fixture
def server(scripted_server):
    scripted_server.coordinator.reset()
    return scripted_server


@pytest.fixture
def dead_url():
    """A port that this test holds, and nothing listens on."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"
