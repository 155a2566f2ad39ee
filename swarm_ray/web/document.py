"""The page as one HTML document, whose content security policy allows only its own script and style."""

import json
from base64 import b64encode
from hashlib import sha256
from importlib.resources import files
from typing import Any

# These are concatenated, in this order, into one script with one scope.
_SCRIPT_NAMES = (
    *("dom", "state", "layout", "canvas-view", "graph", "timeline"),
    *("diff", "task", "blueprint", "result", "delivery", "panels", "view-state", "main"),
)
_ICON = (
    "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 24 24' fill='%237c5cf0' stroke='%237c5cf0' stroke-width='2'>"
    "<path d='M5 12 18 5M5 12l13 7'/><circle cx='5' cy='12' r='3'/><circle cx='18' cy='5' r='3'/>"
    "<circle cx='18' cy='19' r='3'/></svg>"
)


def render_document(embedded_run: dict[str, Any] | None = None) -> str:
    """Return the page's HTML. With `embedded_run`, it shows that data and opens no connection."""
    style = read_static_file("page.css")
    script = "\n".join(read_static_file(f"{name}.js") for name in _SCRIPT_NAMES)
    policy = (
        f"default-src 'none'; script-src '{compute_csp_hash(script)}'; style-src '{compute_csp_hash(style)}'; "
        "img-src data:; "
        f"connect-src '{'none' if embedded_run else 'self'}'; base-uri 'none'; form-action 'none'; "
        "require-trusted-types-for 'script'"
    )
    data = (
        f'<script id="stored" type="application/json">{encode_embedded_json(embedded_run)}</script>'
        if embedded_run
        else ""
    )
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>swarm-ray</title>
<link rel="icon" href="data:image/svg+xml,{_ICON}">
<style>{style}</style>
{read_static_file("body.html")}{data}
<script type="module">{script}</script>
</html>
"""


def encode_embedded_json(value: object) -> str:
    """Encode `value` as ASCII JSON that cannot close the enclosing script element."""
    return json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")


def read_static_file(name: str) -> str:
    return files(__package__).joinpath("static", name).read_text("utf-8")


def compute_csp_hash(text: str) -> str:
    return f"sha256-{b64encode(sha256(text.encode()).digest()).decode()}"
