"""API keys that are kept in files of their own."""

import logging
from collections.abc import Collection
from pathlib import Path

from msgspec.structs import replace

from prefixgate.config.server import ApiKey, digest_of
from prefixgate.config.settings import Settings
from prefixgate.config.text import decode_text

_log = logging.getLogger(__name__)

_MAX_BYTES = 4096


def key_files_of(settings: Settings) -> frozenset[str]:
    entries = (key for key in settings.server.api_keys if isinstance(key, ApiKey))
    return frozenset(entry.key_file for entry in entries if entry.key_file)


def with_secret(entry: ApiKey, in_use: Collection[str] = ()) -> ApiKey:
    """Read the entry's file. Raises ValueError, which never quotes the file.

    Emptying or deleting a file that is `in_use` revokes its key, so that is no error. The entry
    then stays in the list with no secret, because an empty list would admit everyone.
    """
    if entry.key_file is None:
        return entry
    if entry.key:
        raise ValueError("give either `key` or `key_file`.")
    try:
        return replace(entry, key=_read(entry.key_file))
    except ValueError as error:
        if entry.key_file not in in_use:
            raise
        _log.warning("A key is refused until its file can be used again: %s", error)
        return entry


def with_key_files_reread(settings: Settings) -> Settings:
    """The same settings, with each key as its file has it now. A duplicate matches nothing."""
    keys, in_use = list(settings.server.api_keys), key_files_of(settings)
    taken = {digest_of(key) for key in keys if isinstance(key, str) or not key.key_file}
    for position, key in enumerate(keys):
        if isinstance(key, ApiKey) and key.key_file:
            revoked = replace(key, key="")
            current = with_secret(revoked, in_use)
            keys[position] = revoked if current.digest in taken else current
            taken.add(current.digest)
    return replace(settings, server=replace(settings.server, api_keys=tuple(keys)))


def _read(name: str) -> str:
    try:
        with Path(name).expanduser().open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
        lines = decode_text(data).strip().splitlines()
    except (OSError, RuntimeError) as error:  # The second is for `~nobody`.
        cause = error.strerror if isinstance(error, OSError) else error
        raise ValueError(f"cannot read {name}: {cause}.") from None
    except UnicodeError:
        raise ValueError(f"{name} is not text.") from None
    if len(lines) != 1 or len(data) > _MAX_BYTES:
        raise ValueError(f"{name} must hold the key alone, on one line.")
    return lines[0]
