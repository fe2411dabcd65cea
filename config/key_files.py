"""API keys that are kept in files of their own."""

from pathlib import Path

from msgspec.structs import replace

from prefixgate.config.server import ApiKey
from prefixgate.config.text import decode_text

_MAX_BYTES = 4096


def with_secret(entry: ApiKey) -> ApiKey:
    """Raises ValueError, which never quotes the file."""
    if entry.key_file is None:
        return entry
    if entry.key:
        raise ValueError("give either `key` or `key_file`.")
    try:
        with Path(entry.key_file).expanduser().open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
        lines = decode_text(data).strip().splitlines()
    except (OSError, RuntimeError) as error:  # The second is for `~nobody`.
        cause = error.strerror if isinstance(error, OSError) else error
        raise ValueError(f"cannot read {entry.key_file}: {cause}.") from None
    except UnicodeError:
        raise ValueError(f"{entry.key_file} is not text.") from None
    if len(lines) != 1 or len(data) > _MAX_BYTES:
        raise ValueError(f"{entry.key_file} must hold the key alone, on one line.")
    return replace(entry, key=lines[0])
