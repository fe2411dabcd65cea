"""The `server` section: where the gateway listens, and for whom."""

from typing import Annotated

from msgspec import Meta

from prefixgate.config.section import Section


class ApiKey(Section, frozen=True, kw_only=True):
    key: Annotated[str, Meta(min_length=1, description="The secret that the client sends.")]
    name: Annotated[str | None, Meta(description="What to call the key in logs.")] = None

    def __repr__(self) -> str:
        return f"ApiKey(name={self.name!r})"


class ServerSettings(Section, frozen=True, kw_only=True):
    host: Annotated[
        str,
        Meta(
            description="Listening address. Beyond loopback, set `api_keys` or `allow_anonymous`."
        ),
    ] = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535, description="Main port; 0 picks a free one.")] = 8000
    admin_port: Annotated[
        int, Meta(ge=0, le=65535, description="Port of `/admin/*`; 0 picks a free one.")
    ] = 8001
    admin_key: Annotated[
        str | None,
        Meta(description="Key of the admin port. Without one, that port stays on loopback."),
    ] = None
    api_keys: Annotated[
        tuple[Annotated[str, Meta(min_length=1)] | ApiKey, ...],
        Meta(description="Clients' keys, as strings or mappings. Empty: none is asked for."),
    ] = ()
    allow_anonymous: Annotated[
        bool, Meta(description="Listen beyond loopback without `api_keys`.")
    ] = False
    max_body_mb: Annotated[
        float, Meta(gt=0, description="Largest request body in MiB, after decompression.")
    ] = 64
