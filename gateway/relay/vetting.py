"""Applies the guards to a request, whether a client sent it or it is a line of a client's batch."""

from collections.abc import Mapping

from msgspec.structs import replace

from prefixgate.config.server import ServerSettings
from prefixgate.gateway.keys import Client, Keyring
from prefixgate.gateway.relay import guards
from prefixgate.gateway.relay.request import Request
from prefixgate.gateway.session_ids import session_named_in

FLEX = "flex"


def tenant_of(client: Client | None, keyring: Keyring) -> str | None:
    return (client.key.tenant or "") if client and keyring.has_tenants else None


def vet(
    request: Request, headers: Mapping[str, str], server: ServerSettings, *, exposed: bool
) -> Request:
    """Return the request with what its key and its headers decide. Raises ApiError.

    `exposed` says that it came through a port beyond loopback.
    """
    body, client = request.body, request.client
    fields = body.fields
    guards.refuse_internals(fields)
    if exposed:
        guards.refuse_foreign_media(fields, server.media_domains)
    if request.tenant is not None and not request.route.utility:
        body = guards.salt_for_tenant(body, request.tenant or None)
    body, priority = guards.cap_priority(body, headers, client.key if client else None)
    sent_on = request.headers
    # The engine names its reply after this header, in preference to the body's field.
    if "request_id" not in fields or "x-request-id" in headers:
        sent_on += b"X-Request-Id: %b\r\n" % request.request_id.encode()
    return replace(
        request,
        body=body,
        headers=sent_on,
        priority=priority,
        session=session_named_in(fields, headers),
        background=request.background or fields.get("service_tier") == FLEX,
    )
