"""The web pages. Styles and scripts are folded in, so that a page is whole even in a 401, where it asks for the key."""

import base64
import functools
import hashlib
from pathlib import Path

from starlette.responses import HTMLResponse

from convserve.runtime.agreement import SAMPLE_FOLDER

FOLDER = Path(__file__).parents[1] / "web"
PAGES = {  # the HTML, and the scripts that follow common.js
    "/": "index.html state.js images.js classify.js heat.js network.js diagram.js layer.js traffic.js models.js",
    "/docs": "docs.html docs.js",
}
SAMPLES = {path.name: path for path in SAMPLE_FOLDER.glob("*.jpg")} | {
    "ship.jpg": SAMPLE_FOLDER.with_name("sample.jpg")
}


def page_response(path: str, status: int = 200, headers: dict[str, str] | None = None) -> HTMLResponse:
    html, policy = _assembled(path)
    return HTMLResponse(html, status, {"Content-Security-Policy": policy, **(headers or {})})


@functools.cache
def _assembled(path: str) -> tuple[str, str]:
    """The HTML, and a policy under which the browser runs no other script and contacts no other host."""
    style, notices, common, html, *scripts = (
        (FOLDER / name).read_text("utf-8") for name in ("style.css", "notices.html", "common.js", *PAGES[path].split())
    )
    script = "\n".join([common, *scripts])
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = (
        "default-src 'none'; connect-src 'self'; img-src data: blob:; style-src 'unsafe-inline'; "
        f"script-src 'sha256-{digest}'; base-uri 'none'; form-action 'none'"
    )
    html = html.replace("<!-- notices -->\n", notices)
    return html.replace("/* style */", style).replace("/* script */", script), policy
