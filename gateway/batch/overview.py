"""What the status page shows of the batches that have not ended."""

from typing import Any

from msgspec import DecodeError
from msgspec.structs import asdict

from prefixgate.config.settings import Settings
from prefixgate.gateway.batch.store import OBSTACLES, OpenBatch, open_batches, root_of
from prefixgate.gateway.timespec import iso_time

_LISTED = 50


def describe_open_batches(settings: Settings) -> dict[str, Any]:
    """Count the open batches, and describe the oldest. It blocks, as it reads their folders."""
    root = root_of(settings)
    try:
        found = open_batches(root) if settings.batches.enabled else []
        found.sort(key=lambda it: it.folder.name.partition("-")[2])  # Ids sort by age.
        oldest = list(filter(None, map(_describe, found[:_LISTED])))
    except (OSError, DecodeError) as error:
        return {
            "open": 0,
            "oldest": [],
            "problem": f"The batches in {root} are unreadable: {error}",
        }
    return {"open": len(oldest) + len(found[_LISTED:]), "oldest": oldest, "problem": None}


def _describe(folder: OpenBatch) -> dict[str, Any] | None:
    if (batch := folder.read()) is None:  # It has just ended.
        return None
    present = folder.obstacles()
    return {
        "id": batch.id,
        "account": batch.creator.account,
        "model": batch.model,
        "status": "cancelling" if folder.cancelled_at() else batch.status,
        "request_counts": asdict(batch.request_counts),
        "expires": iso_time(batch.expires_at),
        "problem": " ".join(text for name, text in OBSTACLES.items() if name in present) or None,
    }
