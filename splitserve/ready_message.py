"""What is printed once the server can answer."""

import json
import shlex


def join_command(addresses: list[str], key: bytes | None) -> str:
    command = f"splitserve node --role prefill|decode|mixed --coordinator {'|'.join(addresses)}"
    return command if key is None else f"{command} --cluster-key-file FILE"


def ready_message(url: str, model: str) -> str:
    body = json.dumps({"model": model, "messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64})
    return (
        f"\nSplitserve is ready at {url}/v1\n\n"
        f"  curl {url}/v1/chat/completions -H 'Content-Type: application/json' \\\n"
        f"    -d {shlex.quote(body)}\n\n"
        f"Or run `splitserve chat` or `splitserve status`, with --url {url}\n"
    )
