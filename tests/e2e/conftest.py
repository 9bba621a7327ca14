import pytest


@pytest.fixture(scope="session")
def scripted_server():
    from support.api.scripted_coordinator import ApiServer, ScriptedCoordinator, load_served_model

    with ApiServer(load_served_model(), ScriptedCoordinator()) as server:
        yield server


@pytest.fixture
def server(scripted_server):
    """The real API in front of a scripted coordinator."""
    scripted_server.coordinator.reset()
    return scripted_server
