"""A timeline as one HTML file, which loads nothing and runs no script but its own."""

import base64
import hashlib
import importlib.resources

import msgspec

from reconvene.diagnosis.timeline import Timeline


def page(timeline: Timeline) -> bytes:
    """Returns the page for a timeline."""
    html, style, script = (
        (importlib.resources.files(__package__) / f"page.{kind}").read_text("utf-8")
        for kind in ("html", "css", "js")
    )
    policy = f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}"
    if timeline.is_live:
        policy += "; connect-src 'self'"
    data = msgspec.json.encode(timeline).decode().replace("<", "\\u003c")
    return html.format(policy=policy, style=style, script=script, timeline=data).encode()


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
