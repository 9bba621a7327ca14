import pytest


@pytest.fixture(scope="session")
def scripted_server():
    from support.api.scripted_coordinator import ApiServer

    with ApiServer() as server:
        yield server


@pytest.fixture
def server(scripted_server):
    """The real API in front of a scripted coordinator."""
    scripted_server.coordinator.reset()
    return scripted_server
