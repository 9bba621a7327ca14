"""A model that is served under several names."""

import dataclasses
import json

from support.api.guarded_server import GuardedServer, ask


def test_each_name_is_listed_and_answers():
    server = GuardedServer()
    server.model = dataclasses.replace(server.model, name="prod", aliases=("org/alias",))

    def get(path):
        return json.loads(ask(server, "GET", path).body)

    with server:
        cards = get("/v1/models")["data"]
        assert [card["id"] for card in cards] == ["prod", "org/alias"]
        assert [get(f"/v1/models/{card['id']}") for card in cards] == cards
        documented = get("/openapi.json")["components"]["schemas"]["CompletionRequest"]["properties"]
        assert documented["model"]["enum"] == ["prod", "org/alias"]
        for name, status in (("prod", 200), ("org/alias", 200), ("m", 404)):
            body = {"model": name, "prompt": "Hi", "max_tokens": 1}
            assert ask(server, "POST", "/v1/completions", body=body).status == status
