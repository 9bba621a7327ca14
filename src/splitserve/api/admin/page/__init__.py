"""The live page: one document that holds no data, and reads `/cluster` from the browser."""

import base64
import functools
import hashlib
from importlib import resources

from fastapi.responses import HTMLResponse


@functools.cache
def page_response() -> HTMLResponse:
    folder = resources.files(__name__)
    html, style, script = (
        (folder / name).read_text(encoding="utf-8") for name in ("index.html", "style.css", "script.js")
    )
    html = html.replace("<style>", f"<style>{style}").replace("<script>", f"<script>{script}")
    policy = (
        f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
    return HTMLResponse(html, headers={"content-security-policy": policy, "cache-control": "no-cache"})


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
