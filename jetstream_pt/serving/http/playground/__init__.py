"""The playground: one page, with its style and script inlined, that may talk to this server and nothing else."""

import base64
import hashlib
from importlib import resources

from starlette.responses import HTMLResponse


def page() -> HTMLResponse:
    files = resources.files(__name__)
    html, style, script = (files.joinpath(f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js"))
    html = html.replace("<style></style>", f"<style>{style}</style>")
    html = html.replace("<script></script>", f"<script>{script}</script>")
    policy = [
        "default-src 'none'",
        f"style-src {_digest(style)}",
        f"script-src {_digest(script)}",
        "connect-src 'self'",
        "img-src data:",
        "base-uri 'none'",
        "form-action 'none'",
        "frame-ancestors 'none'",
        "require-trusted-types-for 'script'",  # The browser itself then refuses to parse a string as HTML.
    ]
    headers = {"Content-Security-Policy": "; ".join(policy), "Referrer-Policy": "no-referrer", "Vary": "Accept"}
    return HTMLResponse(html, headers=headers)


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
