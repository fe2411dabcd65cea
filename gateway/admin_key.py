"""The admin key that a gateway makes for itself, and how a command on its machine finds it.

A command does not know the gateway's settings, so it asks the admin port where the key's file is.
Any user could be listening at that port, so the answer must prove that it already knows the key.
Only then does the command send it.
"""

import hmac
import os
import secrets
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import NamedTuple
from urllib.parse import quote, unquote_to_bytes

from prefixgate.config.errors import SettingsError

FILE_NAME = "admin_key"
CHALLENGE_HEADER = "x-prefixgate-key-challenge"
_FILE_HEADER = "x-prefixgate-key-file"
_PROOF_HEADER = "x-prefixgate-key-proof"

Address = tuple[str, int]


class AdminKey(NamedTuple):
    secret: str
    file: Path | None = None  # It is None for a key that the settings give.

    def __repr__(self) -> str:
        return f"AdminKey(file={self.file!r})"

    def directions(self, challenge: str, address: Address) -> dict[str, str]:
        """The headers that lead a command to the file. `address` is where it reached us."""
        if self.file is None:
            return {}
        proof = _proof(self.secret, challenge, address)
        return {_FILE_HEADER: quote(bytes(self.file)), _PROOF_HEADER: proof}


def generated_key(folder: Path, inherited: str | None = None) -> AdminKey:
    """Read the key in this private folder, making it first if need be. Raises SettingsError."""
    path = (folder / FILE_NAME).absolute()
    try:
        if not path.exists():
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Several processes may get here at once. The first link wins, and is whole.
            with NamedTemporaryFile("w", dir=folder) as draft, suppress(FileExistsError):
                print(inherited or secrets.token_urlsafe(32), file=draft, flush=True)
                os.fsync(draft.fileno())
                os.link(draft.name, path)
        if path.stat().st_mode & 0o077:  # Kubernetes opens a volume's files to the pod's group.
            path.chmod(0o600)
        secret = path.read_text().strip()
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise SettingsError(f"server.state_dir: {path} cannot be used: {cause}.") from None
    if not secret:
        raise SettingsError(f"server.state_dir: {path} is empty. Delete it to get a new key.")
    return AdminKey(secret, path)


def follow_directions(headers: Mapping[str, str], challenge: str, address: Address) -> str | None:
    """The key that a refusal leads to, if this user can read it and the port already knows it."""
    path = Path(os.fsdecode(unquote_to_bytes(headers.get(_FILE_HEADER, ""))))
    with suppress(OSError, ValueError, TypeError):
        if path.name == FILE_NAME and path.is_file():
            secret = path.read_text().strip()
            proof = _proof(secret, challenge, address)
            if hmac.compare_digest(proof, headers.get(_PROOF_HEADER, "")):
                return secret
    return None


def page_link(admin_url: str, secret: str | None) -> str:
    """A link that opens the status page. Browsers send a URL's fragment to no server."""
    return f"{admin_url.rstrip('/')}/" + (f"#key={quote(secret, safe='')}" if secret else "")


def _proof(secret: str, challenge: str, address: Address) -> str:
    """It covers the address, so that a program at another port cannot pass on a real answer."""
    signed = f"{address[0]} {address[1]} {challenge}".encode(errors="replace")
    return hmac.new(secret.encode(), signed, "sha256").hexdigest()
