"""A timeline as one HTML file, which loads nothing and runs no script but its own."""

import base64
import hashlib
import importlib.resources

import msgspec

from reconvene.diagnosis.timeline import Timeline

# They become one script, in this order.
SCRIPTS = ("common.js", "summary.js", "hosts.js", "chart.js", "incidents.js", "main.js")


def page(timeline: Timeline) -> bytes:
    """Returns the page for a timeline."""
    folder = importlib.resources.files(__package__) / "page_files"
    html, style, *scripts = (
        (folder / name).read_text("utf-8") for name in ("page.html", "page.css", *SCRIPTS)
    )
    script = "\n".join(scripts)
    policy = f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}"
    if timeline.viewer:
        policy += "; connect-src 'self'"
    data = msgspec.json.encode(timeline).decode().replace("<", "\\u003c")
    return html.format(policy=policy, style=style, script=script, timeline=data).encode()


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
