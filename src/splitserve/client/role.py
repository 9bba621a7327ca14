"""`splitserve role`: give a node a role by hand, or hand the choice back."""

from urllib.parse import quote

from splitserve.client.connection import Connection, printable
from splitserve.client.credentials import Credentials


def set_role(url: str, node_id: str, role: str, credentials: Credentials | None = None) -> None:
    connection = Connection(url, credentials, admin=True)
    path = f"/cluster/nodes/{quote(node_id, safe='', errors='replace')}/role?role={quote(role, safe='')}"
    try:
        node = connection.post(path)
        held = "pinned there" if node["role_pinned"] else "not pinned"
        print(printable(f"{node['id']} is a {node['role']} node, and is {held}."))
    except (LookupError, TypeError):
        raise connection.unexpected() from None
