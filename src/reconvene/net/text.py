"""Text files as editors save them."""

import codecs


def as_utf8(data: bytes) -> bytes:
    """From UTF-8 or UTF-16, without a byte order mark."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        data = data.decode("utf-16", errors="replace").encode()
    return data.removeprefix(codecs.BOM_UTF8)
