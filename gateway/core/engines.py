"""Schedulers know only engines, and everyone else only replicas. This translates between them."""

from prefixgate.config.engine_args import flag_values
from prefixgate.replicas.replica import Engine, Replica, engine_id
from prefixgate.routing.messages import Job, ReplicaInfo


class Engines:
    """Of one model."""

    def __init__(self) -> None:
        self.by_id: dict[str, Engine] = {}
        self.ranks: dict[str, list[str]] = {}  # Their ids, by each replica that has several.

    def update(self, replica: Replica, engines: tuple[Engine, ...]) -> list[str]:
        """Returns the ids of those that the replica no longer has."""
        now = {engine.id: engine for engine in engines}
        before = self.ranks.pop(replica.id, None) or self.by_id.keys() & {replica.id}
        gone = [name for name in before if name not in now]
        for name in gone:
            del self.by_id[name]
        self.by_id |= now
        if len(now) > 1:
            self.ranks[replica.id] = list(now)
        return gone

    def name_ranks(self, job: Job) -> None:
        """What the job says of a replica holds for each of its ranks."""
        job.avoid, job.prefillers = self._with_ranks(job.avoid), self._with_ranks(job.prefillers)
        if job.only and job.rank is not None:
            job.only |= {engine_id(name, job.rank) for name in job.only}
        elif job.only:
            job.only = self._with_ranks(job.only)

    def _with_ranks(self, replicas: frozenset[str]) -> frozenset[str]:
        return replicas.union(*(self.ranks.get(name, ()) for name in replicas))


def info_of(engine: Engine, args: tuple[str, ...]) -> ReplicaInfo:
    replica = engine.replica
    return ReplicaInfo(
        engine.id,
        replica.routable,
        replica.generation,
        replica.block_size,
        replica.cache_tokens,
        engine.events,
        replica.url,
        replica.host_tokens,
        replica.disk,
        replica.disk_tokens,
        f"{replica.pid or ''}{engine.id.removeprefix(replica.id)}",
        _stated(args, "--max-num-seqs"),
        _stated(args, "--max-cpu-loras") or _stated(args, "--max-loras"),
    )


def _stated(args: tuple[str, ...], flag: str) -> int | None:
    given = (flag_values(args, flag) or [""])[0]
    return int(given) if given.isdecimal() and len(given) < 10 else None
