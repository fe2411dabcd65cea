"""What the messages are made of."""

from typing import Self

from msgspec import Struct

from prefixgate.gateway.errors import ApiError


class Tagged(Struct, tag=True, array_like=True):
    pass


class Refusal(Struct, array_like=True):
    """An `ApiError` on its way."""

    status: int
    message: str
    cause: str
    retry_after_s: float | None

    @classmethod
    def of(cls, error: ApiError) -> Self:
        return cls(error.status, error.message, error.cause, error.retry_after_s)

    def error(self) -> ApiError:
        wait_s = self.retry_after_s
        return ApiError(self.status, self.message, retry_after_s=wait_s, cause=self.cause)
