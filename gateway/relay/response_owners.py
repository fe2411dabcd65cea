"""Where each stored response is, and whose."""

from prefixgate.gateway.errors import ApiError, quoted
from prefixgate.gateway.link.core_client import CoreClient
from prefixgate.gateway.link.messages import Locate, ResponseOwner, ResponseStored
from prefixgate.gateway.link.rpc import NoAnswer
from prefixgate.gateway.records.usage import UsageLedger

_MAX_ID = 256
_FOR_A_CORE_S = 15


class ResponseOwners:
    """Records and looks up the replica and the tenant of each stored response.

    A `tenant` is None where no key has one, and else empty for the keys that have none.
    """

    def __init__(self, core: CoreClient, ledger: UsageLedger) -> None:
        self._core, self._ledger = core, ledger

    def record(self, replica: str, tenant: str | None, response: str) -> None:
        self._core.send(ResponseStored(_short(response), ResponseOwner(replica, tenant)))
        if tenant is not None:
            self._ledger.record_owner(_short(response), tenant)

    async def holder_of(self, response: str, tenant: str | None) -> str:
        """Return the replica that stored it, or "" if that is not known. Raises ApiError."""
        holder = await self._locate(response, tenant)
        if tenant is not None and holder.tenant != tenant:
            raise no_such_response(response)
        return holder.replica

    async def check_free(self, response: object, tenant: str | None) -> None:
        """A client may choose its response's id, which must not replace another tenant's."""
        if tenant is None or not isinstance(response, str):
            return
        if (await self._locate(response, tenant)).tenant not in (None, tenant):
            raise ApiError(409, "That `request_id` is taken. Choose another.", param="request_id")

    async def _locate(self, response: str, tenant: str | None) -> ResponseOwner:
        question = Locate(_short(response), thorough=tenant is not None)
        try:
            holder: ResponseOwner = await self._core.ask(
                question, ResponseOwner, _FOR_A_CORE_S * question.thorough
            )
        except NoAnswer:
            if question.thorough:
                raise
            return ResponseOwner()
        return holder


def no_such_response(response: str) -> ApiError:
    return ApiError(
        404,
        f"Response with id {quoted(response)} not found. Replicas store responses only with "
        "VLLM_ENABLE_RESPONSES_API_STORE=1, and only until they restart.",
        param="response_id",
    )


def _short(response: str) -> str:
    return response[:_MAX_ID].encode(errors="replace").decode()
