"""Setting a node's role over HTTP and from the command line."""

import pytest

from splitserve.client.admin import set_role
from splitserve.coordinator.errors import UnknownNodeError
from splitserve.errors import SetupError
from support.api.descriptions import described, node


@pytest.fixture(autouse=True)
def nodes(api):
    api.coordinator.cluster = described(nodes=[node(1, "decode"), node(2, "decode", id="rack/2 ?")])


def post(api, path, **headers):
    return api.post(f"/cluster/nodes/{path}", **headers)


def test_a_role_is_pinned_and_freed(api, capsys):
    pinned = {"id": "node-1", "role": "prefill", "role_pinned": True}
    assert post(api, "node-1/role?role=prefill", Origin=api.url) == (200, pinned)
    assert post(api, "node-1/role?role=auto") == (200, pinned | {"role_pinned": False})
    set_role(api.url, "rack/2 ?", "mixed")
    assert capsys.readouterr().out == "rack/2 ? is a mixed node, and is pinned there.\n"


def test_bad_roles_unknown_nodes_and_web_pages_are_refused(api):
    for query in ("", "?role=", "?role=Decode", "?role=leader"):
        status, body = post(api, f"node-1/role{query}")
        assert (status, body["error"]["param"]) == (400, "role")
    assert post(api, "node-1/role?role=mixed", Origin="https://site.example")[0] == 403
    assert api.raw("GET", "/cluster/nodes/node-1/role?role=mixed")[0] == 405
    assert api.coordinator.cluster["nodes"][0] == node(1, "decode")
    api.coordinator.refusal = UnknownNodeError("No such node.")
    assert post(api, "other/role?role=mixed")[1]["error"]["code"] == "node_not_found"
    with pytest.raises(SetupError, match="answered 404: No such node"):
        set_role(api.url, "other", "mixed")
