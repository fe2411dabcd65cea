"""The faults that the simulated engine can be told to have."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

Cut = Literal["reset", "close", "error", "abort", "stall"]


class Faults(Struct, forbid_unknown_fields=True, kw_only=True):
    """The whole state: setting it replaces the last one, so `{}` heals."""

    # `status` and `cut` strike the next `count` generating requests, or all of them if it is null.
    count: Annotated[int, Meta(ge=0)] | None = 1
    status: Annotated[int, Meta(ge=400, le=599)] | None = None
    retry_after: Annotated[int, Meta(ge=0)] | None = None
    cut: Cut | None = None
    after_chunks: Annotated[int, Meta(ge=0)] = 0  # One for each token; a role chunk is not counted.

    routes: list[str] = []  # Each call of these fails with 500.
    hang: bool = False
    dead: bool = False
    exit: Annotated[int, Meta(ge=0, le=255)] | None = None
    exit_on: Annotated[str, Meta(min_length=1)] | None = None

    def strike(self) -> bool:
        """Whether `status` or `cut` applies to the next request, which uses up one of `count`."""
        if self.count == 0 or not (self.status or self.cut):
            return False
        if self.count is not None:
            self.count -= 1
        return True
