import pytest

from support.api.guarded_server import write_certificates


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    return write_certificates(tmp_path_factory.mktemp("tls"))


@pytest.fixture(autouse=True)
def no_key_in_the_environment(monkeypatch):
    for name in ("SPLITSERVE_API_KEY", "SPLITSERVE_ADMIN_KEY", "VLLM_API_KEY", "OPENAI_API_KEY"):
        monkeypatch.delenv(name, raising=False)
