import secrets

import pytest


@pytest.fixture
def key_file(tmp_path):
    path = tmp_path / "cluster.key"
    path.write_text(secrets.token_hex(32) + "\n")
    return str(path)
