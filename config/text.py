"""Reading the text files that users give: settings, keys, traces, batches and token logs.

Windows tools write UTF-16, or UTF-8 with a byte order mark, so the encoding is told from the
first bytes, by the same rule that the standard library applies to JSON.
"""

import io
import json
from gzip import GzipFile


def open_text(file: io.BufferedReader | GzipFile, errors: str = "strict") -> io.TextIOWrapper:
    """Read a binary file as text, without its byte order mark and with every line ending as \\n."""
    return io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), errors)


def decode_text(data: bytes) -> str:
    """Return the text of a whole file. Raises UnicodeDecodeError if the bytes are not text."""
    return open_text(io.BufferedReader(io.BytesIO(data))).read()
