"""All of the settings, and the sections that are too small for a module of their own."""

from typing import Annotated, Literal

from msgspec import Meta, field

from prefixgate.config.models import ModelSettings
from prefixgate.config.routing import RoutingSettings, laid_over
from prefixgate.config.section import Section
from prefixgate.config.server import ClusterSettings, ServerSettings

DEFAULT_PATH = "logs/usage.db"


class HealthSettings(Section, frozen=True, kw_only=True):
    interval_s: Annotated[
        float, Meta(gt=0, description="The time between two health checks of a replica.")
    ] = 2
    stall_s: Annotated[
        float,
        Meta(
            gt=0,
            description="A replica that has work but makes no progress for this long "
            "counts as hung. A stream that is silent this long moves to another replica.",
        ),
    ] = 120
    start_timeout_s: Annotated[
        float, Meta(gt=0, description="How long a launched replica may take to become ready.")
    ] = 1800
    drain_timeout_s: Annotated[
        float,
        Meta(
            ge=0,
            description="How long running requests may take to finish when a replica or the "
            "gateway stops.",
        ),
    ] = 120
    update_timeout_s: Annotated[
        float,
        Meta(
            gt=0, description="A weight update that makes no progress for this long is rolled back."
        ),
    ] = 600
    log_dir: Annotated[
        str, Meta(min_length=1, description="The folder for the output of launched replicas.")
    ] = "logs/replicas"
    orphan_s: Annotated[
        float,
        Meta(
            ge=0,
            description="If the gateway dies, launched replicas wait this long for a new "
            "gateway to adopt them.",
        ),
    ] = 0


class RetrySettings(Section, frozen=True, kw_only=True):
    max_attempts: Annotated[
        int,
        Meta(
            ge=1,
            description="The most times that one request is sent to a replica, including "
            "failovers.",
        ),
    ] = 4
    quarantine_s: Annotated[
        float,
        Meta(
            ge=0,
            description="A request that has crashed two replicas is refused for this long if it "
            "is sent again.",
        ),
    ] = 300
    move_after_s: Annotated[
        float,
        Meta(
            ge=0,
            description="How long streams stay on a draining replica before they move to another.",
        ),
    ] = 5
    hold_back: Annotated[
        Literal["nothing", "calls", "reasoning"],
        Meta(
            description="The part of a streamed reply that the client gets only once the reply is "
            "whole, so that a failover cannot break it. `calls` means everything from the first "
            "tool call on, and `reasoning` everything from the first reasoning or tool call on. "
            "It applies to `/v1/messages` and `/v1/responses`."
        ),
    ] = "nothing"


class TokenSettings(Section, frozen=True, kw_only=True):
    double_bos: Annotated[
        Literal["fix", "warn", "reject"],
        Meta(
            description="What to do with a prompt that would start with two beginning-of-sequence "
            "(BOS) tokens. `fix` prevents the second, `reject` refuses the request, and `warn` "
            "only records a warning."
        ),
    ] = "fix"
    late_system: Annotated[
        Literal["fix", "warn"],
        Meta(
            description="What to do with a system message in the middle of a chat, if the engine "
            "would move it to the top of the prompt. `fix` keeps it in its place, and `warn` only "
            "records a warning."
        ),
    ] = "fix"


class TokenLogSettings(Section, frozen=True, kw_only=True):
    enabled: Annotated[bool, Meta(description="Whether the gateway writes the token log.")] = True
    path: Annotated[
        str,
        Meta(
            min_length=1,
            description="The file to which records are written. Older files are kept beside it.",
        ),
    ] = "logs/tokens.jsonl"
    max_total_mb: Annotated[
        float,
        Meta(
            gt=0,
            description="The most MiB that the log may take, including its older, compressed "
            "files.",
        ),
    ] = 2048
    sample: Annotated[
        float,
        Meta(
            ge=0, le=1, description="The share of records that keep their token ids, from 0 to 1."
        ),
    ] = 1
    output_ids: Annotated[
        bool, Meta(description="Logs the token ids of each reply, as well as those of its prompt.")
    ] = False


class UsageSettings(Section, frozen=True, kw_only=True):
    enabled: Annotated[
        bool, Meta(description="Whether the gateway counts each key's usage in a file.")
    ] = True
    path: Annotated[
        str, Meta(min_length=1, description="The SQLite file that holds the counts.")
    ] = DEFAULT_PATH


class BatchSettings(Section, frozen=True, kw_only=True):
    enabled: Annotated[
        bool, Meta(description="Whether the gateway serves `/v1/files` and `/v1/batches`.")
    ] = True
    shared_dir: Annotated[
        Annotated[str, Meta(min_length=1)] | None,
        Meta(
            description="A folder for files and batches that all gateways of a cluster mount. "
            "By default each gateway keeps its own, in `server.state_dir`."
        ),
    ] = None
    max_file_mb: Annotated[float, Meta(gt=0, description="The largest upload, in MiB.")] = 200
    max_lines: Annotated[int, Meta(ge=1, description="The most requests in one batch.")] = 50_000
    max_stored_mb: Annotated[
        float,
        Meta(
            gt=0,
            description="The most MiB of files and batches that the API keys of one `name` may "
            "store together.",
        ),
    ] = 10_240
    keep_s: Annotated[
        float,
        Meta(gt=0, description="Files, and batches that have ended, are deleted at this age."),
    ] = 30 * 86400


class LoggingSettings(Section, frozen=True, kw_only=True):
    level: Annotated[
        Literal["debug", "info", "warning", "error"],
        Meta(description="The lowest level that is logged. `debug` adds a line for each prompt."),
    ] = "info"
    format: Annotated[
        Literal["text", "json"],
        Meta(description="The format of the log, which goes to standard error."),
    ] = "text"


class TracingSettings(Section, frozen=True, kw_only=True):
    enabled: Annotated[
        bool | None,
        Meta(
            description="Whether the gateway sends OpenTelemetry traces. By default it does if "
            "`endpoint` is set, or if an `OTEL_` environment variable asks for them."
        ),
    ] = None
    endpoint: Annotated[
        str | None,
        Meta(
            description="The URL of a collector that takes OTLP over HTTP, such as "
            "`http://127.0.0.1:4318`."
        ),
    ] = None
    sample: Annotated[
        Annotated[float, Meta(ge=0, le=1)] | None,
        Meta(
            description="The share of new traces to keep. By default `OTEL_TRACES_SAMPLER` "
            "decides, or else all are kept."
        ),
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
            description="The HOST:PORT of Ray's head, or `auto` for the cluster that this machine "
            "is in.",
        ),
    ] = "auto"
    trusted_network: Annotated[
        bool,
        Meta(
            description="Allows a model to have `prefill`, or a `--kv-events-config` in its "
            "`args`. Both open ports that ask for no key, so set this only if nothing outside the "
            "cluster can reach its nodes."
        ),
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
                "ray: a cluster of gateways cannot launch replicas. Remove either `ray` or "
                "`cluster`."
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
