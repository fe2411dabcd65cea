"""Whether requests are traced, by the settings and the standard variables."""

import asyncio
import os
from typing import TYPE_CHECKING

from prefixgate.config.errors import SettingsError
from prefixgate.config.settings import TracingSettings

if TYPE_CHECKING:
    from prefixgate.gateway.relay.spans import Tracer

_LAST_SPANS_S = 3
_OR_OFF = "or set `tracing: off`."


class Tracing:
    def __init__(self) -> None:
        self.tracer: Tracer | None = None
        self._settings: TracingSettings | None = None
        self._prepared: tuple[TracingSettings, Tracer | None] | None = None

    async def prepare(self, settings: TracingSettings) -> None:
        """Raises SettingsError if the spans cannot be sent. Nothing changes until `commit`."""
        self.commit(apply=False)
        if settings != self._settings:
            tracer = await asyncio.to_thread(_tracer, settings) if _wanted(settings) else None
            self._prepared = settings, tracer

    def commit(self, *, apply: bool) -> None:
        if self._prepared:
            (settings, spare), self._prepared = self._prepared, None
            if apply:
                spare, self.tracer, self._settings = self.tracer, spare, settings
            if spare:
                spare.retire()

    async def close(self) -> None:
        """Waits a little for the last spans, but not for a collector that is down."""
        if tracer := self.tracer:
            self.tracer = None
            tracer.retire()
            await asyncio.to_thread(tracer.flushed.wait, _LAST_SPANS_S)


def _wanted(settings: TracingSettings) -> bool:
    if _variable("OTEL_SDK_DISABLED") == "true" or settings.enabled is False:
        return False
    if settings.enabled or settings.endpoint:
        return True
    exporter = _variable("OTEL_TRACES_EXPORTER")
    return exporter != "none" and bool(exporter or _otlp("ENDPOINT"))


def _tracer(settings: TracingSettings) -> "Tracer":
    if not settings.endpoint:
        for asked, known in (
            (_variable("OTEL_TRACES_EXPORTER"), ("", "none", "otlp")),
            (_otlp("PROTOCOL"), ("", "http/protobuf")),
        ):
            if asked not in known:
                raise SettingsError(
                    f"tracing: the OTEL_ variables ask for `{asked}`, but spans are sent only as "
                    f"OTLP over HTTP. Give such a collector as `tracing.endpoint`, {_OR_OFF}"
                )
    try:
        from prefixgate.gateway.relay.spans import Tracer

        return Tracer(settings)
    except ImportError:
        raise SettingsError(
            "tracing: the settings or an OTEL_ variable ask for spans, but OpenTelemetry is not "
            f"installed. Install the `otel` extra (`pip install 'prefixgate[otel]'`), {_OR_OFF}"
        ) from None
    except ValueError as error:
        raise SettingsError(f"tracing: {error}. Check the OTEL_ variables, {_OR_OFF}") from None


def _otlp(name: str) -> str:
    return _variable(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or _variable(f"OTEL_EXPORTER_OTLP_{name}")


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip().lower()
