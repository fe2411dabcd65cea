"""What differs between versions of vLLM. No other module compares versions.

Only what must be known before an engine starts belongs here. Whatever a running engine can show,
such as its routes, metrics and reply fields, is learned from that engine.
"""

import re

# The flags that the gateway adds, by the first version that has them. Older versions refuse them.
_FLAGS_SINCE = {
    # Without this flag, vLLM ignores the token ids with which a sampled chat is resumed.
    (0, 36): ("--enable-prompt-token-ids",),
}


def flags_for(version: str) -> list[str]:
    """Return the flags for a version such as `0.36.0+cpu`, or none if the version is unknown."""
    found = re.match(r"(\d+)\.(\d+)", version)
    release = (int(found[1]), int(found[2])) if found else (0, 0)
    return [flag for since, flags in _FLAGS_SINCE.items() if release >= since for flag in flags]
