"""Which settings are secret, and how they are shown. A key's name decides, in any section."""

import re
from typing import Any

MASK = "***"

_SECRET_NAME = re.compile(r"(.*_)?(keys?|key_sha256|secrets?|password)")
_SECRET_WORD = r"(?:key|token|secret|password|passwd|credentials?|auth\w*|headers?)"
_SECRET_VARIABLE = re.compile(rf"(.*_)?\w*{_SECRET_WORD}(_.*)?", re.IGNORECASE)
_SECRET_FLAG = re.compile(rf"(--?(?:[\w-]*[-_])?{_SECRET_WORD})(=.*)?", re.IGNORECASE | re.DOTALL)
_ASSIGNMENT = re.compile(r"(\w+)=.*", re.DOTALL)
_URL_LOGIN = re.compile(r"(?<=://)[^/\s]*(?=@)")


def is_secret(name: str) -> bool:
    return name != "tls_key" and _SECRET_NAME.fullmatch(name) is not None  # That one is a path.


def hide_logins(text: str) -> str:
    """`text` without the user and password of any URL in it."""
    return _URL_LOGIN.sub(MASK, text)


def masked(data: Any, name: str = "") -> Any:
    """Settings as plain data, fit to be shown. `name` is the key that holds `data`."""
    if isinstance(data, dict):
        if name == "env":
            return {
                key: MASK if _SECRET_VARIABLE.fullmatch(key) else masked(value)
                for key, value in data.items()
            }
        return {key: masked(value, key) for key, value in data.items()}
    if isinstance(data, list | tuple):
        items = [masked(item, name) for item in data]
        return _masked_words(items) if name in ("args", "command") else items
    if isinstance(data, str):
        return MASK if is_secret(name) else hide_logins(data)
    return data


def _masked_words(words: list[str]) -> list[str]:
    shown = []
    after_secret_flag = False
    for word in words:
        flag, assignment = _SECRET_FLAG.fullmatch(word), _ASSIGNMENT.fullmatch(word)
        if flag:
            shown.append(f"{flag[1]}={MASK}" if flag[2] else word)
            after_secret_flag = not flag[2]
        elif after_secret_flag and not word.startswith("--"):  # `--api-key` takes several.
            shown.append(MASK)
        else:
            secret = assignment and _SECRET_VARIABLE.fullmatch(assignment[1])
            shown.append(f"{word.partition('=')[0]}={MASK}" if secret else word)
            after_secret_flag = False
    return shown
