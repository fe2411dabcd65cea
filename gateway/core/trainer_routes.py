"""vLLM's own control routes, answered for a whole model as if it were one large server.

Each has vLLM's parameters, defaults and reply, and is carried out by the same operations as the
routes under /admin/. The routes that SkyRL and prime-rl add to their engines are here too.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from itertools import accumulate
from typing import Any, Literal, TypeVar
from urllib.parse import urlencode

import msgspec
from msgspec import Struct

from prefixgate.gateway.body import dumps
from prefixgate.gateway.core.control import abort_requests, checked_version, describe_faults
from prefixgate.gateway.core.core import Core
from prefixgate.gateway.errors import ApiError
from prefixgate.gateway.link.messages import AbortRequests, AdminCall, AdminReply
from prefixgate.replicas.control.controller import Faults
from prefixgate.replicas.control.desired import Mode
from prefixgate.replicas.control.engine import ControlError
from prefixgate.replicas.control.weights import EngineCall, Json, UpdateOptions
from prefixgate.replicas.fleet import Fleet
from prefixgate.replicas.health.probe import ProbeReply
from prefixgate.replicas.supervisor import ReplicaSupervisor

_T = TypeVar("_T")
_RPC = "/collective_rpc"


class _Pause(Struct):
    mode: Mode = "abort"
    clear_cache: bool = True


class _Sleep(Struct):
    mode: Mode = "abort"
    level: Literal[0, 1, 2] = 1


class _WorldSize(Struct):
    include_dp: bool = True


class _Abort(Struct):
    request_ids: list[str] | None = None


class _Init(Struct):
    init_info: Json


class _Update(Struct):
    update_info: Json | list[Json]


class _Finish(Struct):
    weight_version: str | None = None
    baseline: Json | None = None


class _Rename(Struct):
    new_version: str


class _Rpc(Struct):
    method: str
    args: list[Any] = []
    kwargs: Json = {}


class TrainerCall:
    """One call of a trainer to one model. Its methods raise ApiError or FleetError."""

    def __init__(self, core: Core, fleet: Fleet, model: str, call: AdminCall) -> None:
        self._core, self._model, self._call = core, model, call
        self._controller, self._updater = fleet.controller(model), fleet.updater(model)
        self._body: Json = msgspec.json.decode(call.body)

    # What the model is doing.

    async def health(self) -> AdminReply:
        """A trainer counts the engines' workers once this passes, so all must have started."""
        controller = self._controller
        up = any(each.replica.state.up for each in controller.supervisors) or controller.all_idle
        if controller.still_starting() or not up:
            raise ApiError(503, f"The replicas of {self._model} are not all up.", retry_after_s=2)
        return _json({"status": "ok"})

    async def is_paused(self) -> AdminReply:
        return _json({"is_paused": self._controller.desired.orders.rest is not None})

    async def is_sleeping(self) -> AdminReply:
        return _json({"is_sleeping": self._controller.desired.orders.rest == "asleep"})

    async def weight_info(self) -> AdminReply:
        return _json({"weight_version": self._controller.desired.orders.weights})

    async def ask_one(self) -> AdminReply:
        """Pass the GET on to one replica, for what is the same on all of them."""
        query = {name: value for name, value in self._call.query.items() if name != "model"}
        async with self._controller.awake():
            first = self._engines()[:1]
            return _as_one(await self._get_from(first, f"{self._call.path}?{urlencode(query)}"))

    async def world_size(self) -> AdminReply:
        if self._query(_WorldSize).include_dp:
            return _json({"world_size": sum((await self._world_sizes()).values())})
        return await self.ask_one()  # Without `include_dp`, the question is about one engine.

    # Pausing, sleeping and caches.

    async def pause(self) -> AdminReply:
        asked = self._query(_Pause)
        faults = await self._controller.pause(asked.mode)
        await self._abort_queued(asked.mode)
        if asked.clear_cache:
            faults |= await self._controller.reset_cache()
        return self._done(faults, {"status": "paused"})

    async def resume(self) -> AdminReply:
        await self._updater.abort_if_unfinished()
        return self._done(await self._controller.resume(), {"status": "resumed"})

    async def sleep(self) -> AdminReply:
        asked, controller = self._query(_Sleep), self._controller
        if asked.level == 0:  # In vLLM, this level only pauses.
            faults = await controller.pause(asked.mode)
        else:
            faults = await controller.sleep(asked.mode, asked.level)
        await self._abort_queued(asked.mode)
        return self._done(faults, {"status": "sleeping", "level": asked.level})

    async def wake_up(self) -> AdminReply:
        tags = self._call.query["tags"].split(",") if self._call.query.get("tags") else None
        if tags == ["weights"]:
            faults = await self._controller.wake_weights()
            return self._done(faults, {"status": "sleeping", "tags": tags})
        await self._updater.abort_if_unfinished()
        return self._done(await self._controller.wake(), {"status": "awake", "tags": tags})

    async def abort_requests(self) -> AdminReply:
        ids = self._fields(_Abort).request_ids or None
        count = await abort_requests(self._core, AbortRequests(model=self._model, ids=ids))
        return _json({"status": "aborted", "aborted": count})

    async def reset_prefix_cache(self) -> AdminReply:
        return self._done(await self._controller.reset_cache(), {"success": True})

    async def pass_on(self) -> AdminReply:
        """Make the same call to every engine, for what the gateway keeps no account of."""
        return _as_one(await self._post_to_all(self._call.path, self._body))

    # Weights.

    async def init_transfer(self) -> AdminReply:
        info = self._fields(_Init).init_info
        # The backend with a mesh keeps `rank_offset` for all workers, and has a second offset.
        offset = "worker_rank_offset" if "dst_mesh_dims" in info else "rank_offset"
        first = info.get("worker_rank_offset") or info.get("rank_offset")
        own = {}
        if type(first) is int:
            offsets = await self._rank_offsets(first, info.get("world_size"))
            own = {id_: {"init_info": {offset: rank}} for id_, rank in offsets.items()}
        faults = await self._updater.connect(UpdateOptions(body={"init_info": info}, own=own))
        return self._done(faults, {"message": "Weight transfer initialized"})

    async def init_broadcaster(self) -> AdminReply:
        """This is prime-rl's way to connect a trainer."""
        if type(first := self._body.get("rank_offset")) is not int:
            raise ApiError(400, "`rank_offset` must be a whole number.", param="rank_offset")
        offsets = await self._rank_offsets(first, self._body.get("inference_world_size"))
        own = {id_: {"rank_offset": rank} for id_, rank in offsets.items()}
        options = UpdateOptions(body=self._body, own=own, route=self._call.path)
        return self._done(await self._updater.connect(options), {"status": "ok"})

    async def shut_transfer_down(self) -> AdminReply:
        faults = await self._updater.disconnect(UpdateOptions())
        return self._done(faults, {"message": "Weight transfer shut down"})

    async def start_update(self) -> AdminReply:
        faults = await self._updater.start(UpdateOptions(body=self._body))
        return self._done(faults, {"message": "Weight update started"})

    async def update_weights(self) -> AdminReply:
        if "weight_dir" in self._body:  # For prime-rl, this one call is the whole update.
            faults = await self._updater.update_at_once(EngineCall(self._call.path, self._body))
            return self._done(faults, {"status": "ok"})
        info = self._fields(_Update).update_info
        options = UpdateOptions(body={"update_info": info})
        if isinstance(info, list):
            options = UpdateOptions(own=await self._shares_of(info))
        return self._done(await self._updater.send(options), {"message": "Weights updated"})

    async def finish_update(self) -> AdminReply:
        asked = self._fields(_Finish)
        if asked.baseline is not None:
            message = "The gateway cannot compare weights with a `baseline`. Leave it out."
            raise ApiError(400, message, param="baseline")
        options = UpdateOptions(version=checked_version(asked.weight_version, "weight_version"))
        faults = await self._updater.finish(options)
        return self._done(faults, {"message": "Weight update finished"})

    async def rename_weights(self) -> AdminReply:
        version = self._fields(_Rename).new_version
        checked_version(version, "new_version")
        faults = await self._updater.rename(version)
        return self._done(faults, {"success": True, "new_version": version})

    async def collective_rpc(self) -> AdminReply:
        """The methods that are known to change the weights are steps of an update."""
        asked, updater = self._fields(_Rpc), self._updater
        options = UpdateOptions(body=self._body, route=_RPC)
        match asked.method, asked.kwargs.get("weights_path"):
            case "reload_weights", str(path):
                faults = await updater.reload(UpdateOptions(body={"path": path}))
            case "reload_weights", _:
                faults = await updater.update_at_once(EngineCall(_RPC, self._body))
            case "skyrl_start_weight_update", _:
                faults = await updater.start(options)
            case "update_weights_nccl" | "update_weights_ipc", _:
                faults = await updater.send(options)
            case "skyrl_finish_weight_update", _:
                faults = await updater.finish(options)
            case _:
                return _joined_results(await self._post_to_all(_RPC, self._body))
        return self._done(faults, {"results": []})

    # What the routes share.

    def _query(self, shape: type[_T]) -> _T:
        return self._read(self._call.query, shape, "query")

    def _fields(self, shape: type[_T]) -> _T:
        return self._read(self._body, shape, "body")

    def _read(self, given: Mapping[str, Any], shape: type[_T], what: str) -> _T:
        try:
            return msgspec.convert(given, shape, strict=False)
        except msgspec.ValidationError as error:
            raise ApiError(400, f"The {what} does not suit {self._call.path}: {error}.") from None

    def _check(self, faults: Faults) -> None:
        if faults:
            raise ApiError(502, describe_faults(faults, len(self._controller.supervisors)))

    def _done(self, faults: Faults, reply: Json) -> AdminReply:
        self._check(faults)
        return _json(reply)

    async def _abort_queued(self, mode: Mode) -> None:
        """vLLM aborts the requests that wait too, and here most of those are in the gateway."""
        if mode == "abort":
            await abort_requests(self._core, AbortRequests(model=self._model))

    def _engines(self) -> list[ReplicaSupervisor]:
        if not (reachable := self._controller.reachable):
            message = f"No replica of {self._model} is running. Try again once one is."
            raise ApiError(503, message, retry_after_s=2)
        return reachable

    async def _post_to_all(self, path: str, body: Json) -> dict[str, ProbeReply]:
        controller, replies = self._controller, {}

        async def call(supervisor: ReplicaSupervisor) -> None:
            replies[supervisor.replica.id] = await supervisor.engine.ask(path, body)

        async with controller.awake(), controller.desired.operation():
            engines = self._engines()
            self._check(await controller.each(engines, call))
        return {each.replica.id: replies[each.replica.id] for each in engines}

    async def _get_from(self, engines: list[ReplicaSupervisor], path: str) -> dict[str, ProbeReply]:
        """Make a GET, which need not wait for the operations that are under way."""

        async def get(supervisor: ReplicaSupervisor) -> tuple[str, ProbeReply]:
            try:
                return supervisor.replica.id, await supervisor.engine.ask(path)
            except ControlError as error:
                raise ApiError(502, f"Replica {supervisor.replica.id} failed. {error}") from None

        return dict(await asyncio.gather(*map(get, engines)))

    async def _world_sizes(self) -> dict[str, int]:
        """Return each replica's number of workers, in the order in which they get their ranks."""
        async with self._controller.awake():
            await self.health()
            replies = await self._get_from(self._engines(), "/get_world_size")
        sizes = {}
        for id_, reply in replies.items():
            match reply.json():
                case {"world_size": int(size)}:
                    sizes[id_] = size
                case _:
                    message = f"Replica {id_} answers /get_world_size with {reply.status}."
                    raise ApiError(502, message)
        return sizes

    async def _rank_offsets(self, first: int, world_size: object) -> dict[str, int]:
        sizes = await self._world_sizes()
        workers = sum(sizes.values())
        if type(world_size) is int and first + workers > world_size:
            raise ApiError(
                409,
                f"{self._model} has {workers} workers, which do not fit from rank {first} in a "
                f"group of {world_size}. Ask /get_world_size again, and repeat the call.",
            )
        return dict(zip(sizes, accumulate(sizes.values(), initial=first), strict=False))

    async def _shares_of(self, entries: list[Json]) -> dict[str, Json]:
        """A list has an entry for each worker, and each replica counts its workers from 0."""
        sizes = await self._world_sizes()
        if len(entries) != (workers := sum(sizes.values())):
            message = f"`update_info` has {len(entries)} entries, for {workers} workers."
            raise ApiError(400, message, param="update_info")
        starts = zip(sizes.items(), accumulate(sizes.values(), initial=0), strict=False)
        return {id_: {"update_info": entries[at : at + size]} for (id_, size), at in starts}


def _json(value: Json) -> AdminReply:
    return AdminReply(dumps(value))


def _as_one(replies: dict[str, ProbeReply]) -> AdminReply:
    """Return the first reply if all have its status, as with a refusal that every engine gives."""
    first = next(iter(replies.values()))
    if all(reply.status == first.status for reply in replies.values()):
        is_json = first.body.startswith((b"{", b"[", b'"'))
        headers = {} if is_json else {"Content-Type": "text/plain"}
        return AdminReply(first.body, status=first.status, headers=headers)
    each = " ".join(f"Replica {id_} answered {reply.status}." for id_, reply in replies.items())
    raise ApiError(502, f"The call did not have the same result on every replica. {each}")


def _joined_results(replies: dict[str, ProbeReply]) -> AdminReply:
    answers = [reply.json() for reply in replies.values()]
    if not all(
        isinstance(each, dict) and isinstance(each.get("results"), list) for each in answers
    ):
        return _as_one(replies)
    return _json({"results": [result for each in answers for result in each["results"]]})


_PASSED_ON = (
    *("/reset_mm_cache", "/reset_encoder_cache", "/v1/load_lora_adapter"),
    *("/v1/unload_lora_adapter", "/load_lora_adapter", "/skyrl/v1/load_lora_adapter"),
    "/fetch_weights",
)
TRAINER_ROUTES: dict[tuple[str, str], Callable[[TrainerCall], Awaitable[AdminReply]]] = {
    ("GET", "/health"): TrainerCall.health,
    ("GET", "/is_paused"): TrainerCall.is_paused,
    ("GET", "/is_sleeping"): TrainerCall.is_sleeping,
    ("GET", "/weight_info"): TrainerCall.weight_info,
    ("GET", "/server_info"): TrainerCall.ask_one,
    ("GET", "/get_world_size"): TrainerCall.world_size,
    ("POST", "/pause"): TrainerCall.pause,
    ("POST", "/resume"): TrainerCall.resume,
    ("POST", "/sleep"): TrainerCall.sleep,
    ("POST", "/wake_up"): TrainerCall.wake_up,
    ("POST", "/abort_requests"): TrainerCall.abort_requests,
    ("POST", "/reset_prefix_cache"): TrainerCall.reset_prefix_cache,
    ("POST", "/init_weight_transfer_engine"): TrainerCall.init_transfer,
    ("POST", "/init_broadcaster"): TrainerCall.init_broadcaster,
    ("POST", "/shutdown_weight_transfer_engine"): TrainerCall.shut_transfer_down,
    ("POST", "/start_weight_update"): TrainerCall.start_update,
    ("POST", "/update_weights"): TrainerCall.update_weights,
    ("POST", "/finish_weight_update"): TrainerCall.finish_update,
    ("POST", "/update_weight_version"): TrainerCall.rename_weights,
    ("POST", _RPC): TrainerCall.collective_rpc,
    **{("POST", path): TrainerCall.pass_on for path in _PASSED_ON},
}
