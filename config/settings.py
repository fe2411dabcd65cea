"""All of the settings, and the sections that are too small for a module of their own."""

from typing import Annotated, Literal

from msgspec import Meta, field

from prefixgate.config.models import ModelSettings
from prefixgate.config.routing import RoutingSettings, laid_over
from prefixgate.config.section import Section
from prefixgate.config.server import ClusterSettings, ServerSettings

DEFAULT_PATH = "logs/usage.db"


class HealthSettings(Section, frozen=True, kw_only=True):
    interval_s: Annotated[float, Meta(gt=0, description="Time between health checks.")] = 2
    stall_s: Annotated[
        float,
        Meta(
            gt=0, description="Work in flight and no progress for this long: the replica is hung."
        ),
    ] = 120
    start_timeout_s: Annotated[
        float, Meta(gt=0, description="Time that a replica has to become ready.")
    ] = 1800
    drain_timeout_s: Annotated[
        float, Meta(ge=0, description="Time that running requests have to finish before a stop.")
    ] = 120
    update_timeout_s: Annotated[
        float,
        Meta(gt=0, description="A weight transfer with no call for this long is rolled back."),
    ] = 600
    log_dir: Annotated[
        str, Meta(min_length=1, description="Folder for the output of launched replicas.")
    ] = "logs/replicas"
    orphan_s: Annotated[
        float,
        Meta(ge=0, description="Time that launched replicas wait for a new gateway if this dies."),
    ] = 0


class RetrySettings(Section, frozen=True, kw_only=True):
    max_attempts: Annotated[
        int,
        Meta(ge=1, description="Times that one request may reach a replica, failovers included."),
    ] = 4
    quarantine_s: Annotated[
        float, Meta(ge=0, description="How long a request that crashed two replicas is refused.")
    ] = 300
    move_after_s: Annotated[
        float,
        Meta(ge=0, description="Time that streams have on a draining replica before they move."),
    ] = 5
    hold_back: Annotated[
        Literal["nothing", "calls", "reasoning"],
        Meta(description="From what on a stream of messages or responses is sent only when whole."),
    ] = "nothing"


class TokenSettings(Section, frozen=True, kw_only=True):
    double_bos: Annotated[
        Literal["fix", "warn", "reject"],
        Meta(description="What to do with a prompt that would start with two BOS tokens."),
    ] = "fix"
    late_system: Annotated[
        Literal["fix", "warn"],
        Meta(description="What to do with a system message that the engine would move to the top."),
    ] = "fix"


class TokenLogSettings(Section, frozen=True, kw_only=True):
    enabled: Annotated[bool, Meta(description="Write the token log.")] = True
    path: Annotated[str, Meta(min_length=1, description="The current file.")] = "logs/tokens.jsonl"
    max_total_mb: Annotated[
        float, Meta(gt=0, description="Cap in MiB, with the rotated, compressed files.")
    ] = 2048
    sample: Annotated[
        float, Meta(ge=0, le=1, description="Share of records that keep their ids.")
    ] = 1
    output_ids: Annotated[bool, Meta(description="Log the generated ids too.")] = False


class UsageSettings(Section, frozen=True, kw_only=True):
    enabled: Annotated[bool, Meta(description="Keep each key's usage.")] = True
    path: Annotated[str, Meta(min_length=1, description="The SQLite file.")] = DEFAULT_PATH


class BatchSettings(Section, frozen=True, kw_only=True):
    enabled: Annotated[bool, Meta(description="Serve `/v1/files` and `/v1/batches`.")] = True
    shared_dir: Annotated[
        Annotated[str, Meta(min_length=1)] | None,
        Meta(description="A folder that all gateways of a cluster mount. Default: in `state_dir`."),
    ] = None
    max_file_mb: Annotated[float, Meta(gt=0, description="Largest upload in MiB.")] = 200
    max_lines: Annotated[int, Meta(ge=1, description="Most requests in one batch.")] = 50_000
    max_stored_mb: Annotated[
        float, Meta(gt=0, description="Most MiB that one key's name may keep in files and batches.")
    ] = 10_240
    keep_s: Annotated[
        float, Meta(gt=0, description="Files and ended batches are deleted at this age.")
    ] = 30 * 86400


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


class RaySettings(Section, frozen=True, kw_only=True):
    address: Annotated[
        str,
        Meta(
            min_length=1,
            description="The head's HOST:PORT, or `auto` for the cluster that this machine is in.",
        ),
    ] = "auto"
    trusted_network: Annotated[
        bool,
        Meta(description="Allows `prefill` and other engine ports that ask nobody for a key."),
    ] = False

    def __post_init__(self) -> None:
        host, _, port = self.address.rpartition(":")
        if self.address != "auto" and not (host and "/" not in host and port.isdecimal()):
            raise ValueError(
                "address: write `auto`, or the head's HOST:PORT as `ray start` prints it. The "
                "gateway must run on a node of the cluster."
            )


class Settings(Section, frozen=True, kw_only=True):
    server: ServerSettings = field(default_factory=ServerSettings)
    cluster: ClusterSettings | None = None
    ray: RaySettings | None = None
    models: Annotated[tuple[ModelSettings, ...], Meta(min_length=1)]
    routing: RoutingSettings = field(default_factory=RoutingSettings)
    health: HealthSettings = field(default_factory=HealthSettings)
    retry: RetrySettings = field(default_factory=RetrySettings)
    tokens: TokenSettings = field(default_factory=TokenSettings)
    token_log: TokenLogSettings = field(default_factory=TokenLogSettings)
    usage: UsageSettings = field(default_factory=UsageSettings)
    batches: BatchSettings = field(default_factory=BatchSettings)
    logging: LoggingSettings = field(default_factory=LoggingSettings)
    tracing: TracingSettings = field(default_factory=TracingSettings)

    def __post_init__(self) -> None:
        if self.cluster and self.ray:
            raise ValueError(
                "ray: a `cluster` of gateways launches no replicas, so use one or the other."
            )
        names: set[str] = set()
        for position, model in enumerate(self.models):
            keys = {"name": [model.name], "aliases": model.aliases, "adapters": model.adapters}
            for key, name in ((key, name) for key, given in keys.items() for name in given):
                if name in names:
                    raise ValueError(
                        f"models.{position}.{key}: the name {name} is used twice. "
                        "For more copies of one model, raise its `replicas`."
                    )
                names.add(name)
            pools = filter(None, (model, model.prefill_pool))
            if self.cluster and any(pool.replicas or not pool.run_elsewhere for pool in pools):
                raise ValueError(
                    f"models.{position}.name: a cluster launches no replicas, since any gateway "
                    f"may be its core. Give {model.name} `urls`, `dns` or `kubernetes` alone."
                )
            self._check_stand_ins(position, model)

    def _check_stand_ins(self, position: int, model: ModelSettings) -> None:
        others = [each.name for each in self.models if each is not model]
        for key, name in model.stand_ins.items():
            if name not in others:
                known = f": {', '.join(others)}" if others else ", and there is none"
                raise ValueError(
                    f"models.{position}.{key}.model: it must be the `name` of another model{known}."
                )

    def routing_for(self, model: ModelSettings) -> RoutingSettings:
        return laid_over(model.routing, self.routing)
