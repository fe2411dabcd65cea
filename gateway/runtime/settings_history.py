"""Which of a cluster's settings are the newest, so that an old file cannot undo a change.

The state store, of which every gateway has a copy, lists the settings that have been in force. It
holds only digests, made with the cluster's key, so it gives away no secret.
"""

import hmac
import json
import logging
import os
from collections import deque
from contextlib import suppress
from time import time

from msgspec import Struct
from msgspec.structs import replace

from prefixgate.config.changes import shared_parts
from prefixgate.config.server import ApiKey, ClusterSettings
from prefixgate.config.settings import Settings
from prefixgate.gateway.link.messages import FileState
from prefixgate.replicas.state_store import StateError, StateStore

_log = logging.getLogger(__name__)

_ROW = "history"
_KEPT = 100
_NO_KEY = ApiKey(key_file=os.devnull)  # It matches nothing, where an empty list would admit all.


class _History(Struct, frozen=True):
    """A row of the state store, and so a stored format. The keys are the newest settings'."""

    settings: tuple[str, ...] = ()  # The newest is last.
    api_keys: frozenset[str] = frozenset()
    admin_key: str = ""
    at: float = 0.0


class SettingsHistory:
    def __init__(self, store: StateStore, own: Settings, cluster: ClusterSettings) -> None:
        self._store = store
        self._key = cluster.key.encode(errors="surrogateescape")
        # This file is the gateway's own, and is not copied to the others as the store is.
        self._last_file = own.server.state_path / f"last_settings_{own.server.port}"
        self._recorded = _History()  # The store may have failed to take it.
        self._digests: deque[tuple[Settings, str]] = deque(maxlen=4)

    def digest(self, settings: Settings) -> str:
        """It is the same at every gateway, since it leaves out what is each one's own."""
        for known, digest in self._digests:
            if known is settings:
                return digest
        # A default such as 120 becomes 120.0 on its way over a link, and must not differ for that.
        plain = json.loads(json.dumps(shared_parts(settings)), parse_int=float)
        digest = self._sign(json.dumps(plain, sort_keys=True))
        self._digests.append((settings, digest))
        return digest

    @property
    def newest(self) -> str | None:
        digests = self._read().settings
        return digests[-1] if digests else None

    def state_of(self, file: Settings) -> FileState:
        """Whether this gateway's file has changed since the gateway last ran."""
        with suppress(OSError, ValueError):
            return "unchanged" if self._last_file.read_text() == self.digest(file) else "edited"
        return "first_seen"

    def mark_seen(self, file: Settings) -> None:
        draft = self._last_file.with_suffix(".new")
        try:
            draft.write_text(self.digest(file))
            draft.replace(self._last_file)
        except OSError as error:
            _log.warning("%s cannot be written: %s.", self._last_file, error.strerror)
            with suppress(OSError):  # An old digest would make the file look edited.
                self._last_file.unlink()

    def wins(self, file: Settings, state: FileState) -> bool:
        """Whether the cluster should run the settings in a gateway's file."""
        digests, digest = self._read().settings, self.digest(file)
        if state == "edited" or not digests or digest == digests[-1]:
            return True
        return state == "first_seen" and digest not in digests

    def record(self, settings: Settings) -> None:
        """Make these the newest. A full disk must not keep a key from being revoked."""
        old, digest = self._read(), self.digest(settings)
        if old.settings[-1:] == (digest,):
            return
        self._recorded = _History(
            settings=(*old.settings[-_KEPT:], digest),
            api_keys=frozenset(map(self._key_digest, settings.server.api_keys)),
            admin_key=self._sign(settings.server.admin_key or ""),
            at=max(time(), old.at + 1),
        )
        try:
            self._store.write("settings", {_ROW: self._recorded})
        except StateError as error:
            _log.error("The cluster cannot store which settings are the newest: %s", error)

    def without_revoked_keys(self, settings: Settings) -> Settings:
        """What to run if no gateway that answers has the newest settings."""
        history, server = self._read(), settings.server
        keys = server.api_keys
        if history.api_keys:
            keys = tuple(key for key in keys if self._key_digest(key) in history.api_keys)
            keys = keys or (_NO_KEY,)
        admin_key = server.admin_key
        if self._sign(admin_key or "") != history.admin_key:
            admin_key = None
        return replace(settings, server=replace(server, api_keys=keys, admin_key=admin_key))

    def _read(self) -> _History:
        stored = self._store.read("settings", _History).get(_ROW, self._recorded)
        return stored if stored.at >= self._recorded.at else self._recorded

    def _key_digest(self, key: str | ApiKey) -> str:
        """A key whose expiry has changed counts as another, since an earlier date revokes it."""
        if isinstance(key, str):
            return self._sign(key)
        secret = key.key_sha256 or key.key
        return self._sign(f"{secret} until {key.expires}" if key.expires else secret)

    def _sign(self, text: str) -> str:
        return hmac.digest(self._key, text.encode(errors="surrogateescape"), "sha256").hex()[:32]
