from splitserve.client.admin import drain_node
from splitserve.client.connection import Connection


def test_a_sequence_whose_transfer_failed_counts_as_computed_again(monkeypatch, capsys, dead_url):
    views = iter(
        [
            {"nodes": [], "moved": 10, "failovers": 20, "failed_transfers": 30},
            {"nodes": [], "moved": 15, "failovers": 21, "failed_transfers": 32},
        ]
    )
    monkeypatch.setattr(Connection, "get", lambda *_: next(views))
    monkeypatch.setattr(Connection, "post", lambda *_: {"pid": 42})
    drain_node(dead_url, "node-0", force=False, wait=True)
    assert "Computed again: 3." in capsys.readouterr().out
