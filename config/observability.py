"""The `logging` and `tracing` sections."""

from typing import Annotated, Literal

from msgspec import Meta

from prefixgate.config.section import Section


class LoggingSettings(Section, frozen=True, kw_only=True):
    level: Annotated[
        Literal["debug", "info", "warning", "error"],
        Meta(description="The least that is logged. `debug` adds a line for each prompt."),
    ] = "info"
    format: Annotated[
        Literal["text", "json"], Meta(description="Of the lines on standard error.")
    ] = "text"


class TracingSettings(Section, frozen=True, kw_only=True):
    enabled: Annotated[
        bool | None,
        Meta(description="Send spans. Default: if `endpoint` or an `OTEL_` variable asks for it."),
    ] = None
    endpoint: Annotated[
        str | None, Meta(description="An OTLP/HTTP collector, as in `http://127.0.0.1:4318`.")
    ] = None
    sample: Annotated[
        Annotated[float, Meta(ge=0, le=1)] | None,
        Meta(description="Share of new traces to keep. Default: `OTEL_TRACES_SAMPLER`, or all."),
    ] = None

    def __post_init__(self) -> None:
        if self.endpoint is not None:
            scheme, _, rest = self.endpoint.partition("://")
            if scheme.lower() not in ("http", "https") or not rest.strip("/"):
                raise ValueError("endpoint: give a URL, as in http://127.0.0.1:4318.")
