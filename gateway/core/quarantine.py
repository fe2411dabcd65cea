"""The bodies that have crashed replicas, and are refused for a while."""

from prefixgate.gateway.errors import ApiError

_MAX_BODIES = 1024


class Quarantine:
    def __init__(self) -> None:
        self._until: dict[int, float] = {}  # By digest.

    def add(self, digest: int, until: float) -> None:
        if len(self._until) >= _MAX_BODIES:
            del self._until[next(iter(self._until))]
        self._until[digest] = until

    def check(self, digest: int, now: float) -> None:
        if now < self._until.get(digest, now):
            raise poison()


def poison() -> ApiError:
    message = (
        "Two replicas crashed while serving this request, and it is all that they had in common. "
        "It will be refused for a while. Change the request, or see the replicas' logs."
    )
    return ApiError(500, message, cause="crashes_replicas")
