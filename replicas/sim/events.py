"""KV events over ZeroMQ, with replay, in vLLM's frames."""

import asyncio
import time
from collections import deque
from typing import Any

import msgspec
import zmq
import zmq.asyncio

from prefixgate.replicas.sim.choice import SimChoice
from prefixgate.replicas.sim.errors import StartError
from prefixgate.replicas.sim.flags import EventsConfig, Flags
from prefixgate.replicas.sim.tiers import Moved
from prefixgate.replicas.sim.work import RemovedKeys, StoredKeys

_END = b"\xff" * 8
_BARE: dict[str, Any] = {
    "type": "BlockStored",
    "block_hashes": None,
    "parent_block_hash": None,
    "token_ids": [],
    "block_size": 0,
    "lora_id": None,
    "medium": None,
    "lora_name": None,
    "group_idx": 0,
}


class Publisher:
    def __init__(self, flags: Flags, rank: int = 0) -> None:
        config, self._rank = flags.kv_events_config, rank
        replay = config.replay_endpoint and _of_rank(config.replay_endpoint, rank)
        endpoint = _of_rank(config.endpoint, rank)
        config = msgspec.structs.replace(config, endpoint=endpoint, replay_endpoint=replay)
        self._block_size = flags.engine.block_size
        self._adapter_ids = {name: n for n, (name, _) in enumerate(flags.lora_modules, 1)}
        self._folder = flags.kv_transfer_config.folder
        self._topic = config.topic.encode()
        self._sequence = 0
        self._sent: deque[tuple[bytes, bytes]] = deque(maxlen=config.buffer_steps)
        self._cleared = False
        self._context = zmq.asyncio.Context()
        self._replaying: asyncio.Task[None] | None = None
        try:
            self.source = self._open(config)
        except zmq.ZMQError as error:
            self.close()
            raise StartError(f"cannot publish KV events: {error}") from error

    def close(self) -> None:
        if self._replaying:
            self._replaying.cancel()
        self._context.destroy(linger=0)

    def record_cleared(self) -> None:
        """As in vLLM, it is told with the next step."""
        self._cleared = True

    def publish(self, events: list[StoredKeys[SimChoice] | RemovedKeys | Moved]) -> None:
        """Publish the events of one step. Call it after every step."""
        batch: list[Any] = [{"type": "AllBlocksCleared"}] if self._cleared else []
        for event in events:
            if isinstance(event, StoredKeys):
                batch.append(self._stored(event))
            elif isinstance(event, Moved):
                batch += self._moved(event)
            else:
                batch += [_removed([key], "GPU") for key in event.keys]
        if not batch:
            return
        payload = msgspec.msgpack.encode([time.time(), batch, self._rank])
        frames = self._sequence.to_bytes(8), payload
        self._sequence, self._cleared = self._sequence + 1, False
        self._sent.append(frames)
        # A PUB socket never waits, so the future that this returns is done already.
        self._socket.send_multipart([self._topic, *frames])

    def _open(self, config: EventsConfig) -> EventsConfig:
        """Returns `config` with the ports that were left to the system filled in."""
        self._socket = self._context.socket(zmq.PUB)
        self._socket.set_hwm(config.hwm)
        endpoint, replay = config.endpoint, config.replay_endpoint
        if "*" in endpoint or "::" in endpoint or endpoint.startswith(("ipc://", "inproc://")):
            endpoint = _bind(self._socket, endpoint)
        else:
            self._socket.connect(endpoint)
        if replay:
            router = self._context.socket(zmq.ROUTER)
            router.set_hwm(config.buffer_steps + 1)
            replay = _bind(router, replay)
            self._replaying = asyncio.create_task(self._replay(router))
        return msgspec.structs.replace(config, endpoint=endpoint, replay_endpoint=replay)

    async def _replay(self, router: zmq.asyncio.Socket) -> None:
        while True:
            frames = await router.recv_multipart()
            if len(frames) != 3:
                continue
            client, _, start = frames
            for sequence, payload in list(self._sent):
                if int.from_bytes(sequence) >= int.from_bytes(start):
                    await router.send_multipart([client, b"", self._topic, sequence, payload])
            await router.send_multipart([client, b"", b"", _END, b""])

    def _stored(self, event: StoredKeys[SimChoice]) -> dict[str, Any]:
        choice, size = event.request.tag, self._block_size
        start, end = event.first * size, (event.first + len(event.keys)) * size
        prompt = choice.prompt
        return {
            "type": "BlockStored",
            "block_hashes": event.keys,
            "parent_block_hash": event.parent,
            "token_ids": choice.ids[start:end],
            "block_size": size,
            "lora_id": self._adapter_ids.get(prompt.adapter or ""),
            "medium": "GPU",
            "lora_name": prompt.adapter,
            "extra_keys": [prompt.extra_keys(at, at + size) for at in range(start, end, size)],
            "group_idx": 0,
            "kv_cache_spec_kind": "full_attention",
            **({"session_id": prompt.session} if prompt.session else {}),
        }

    def _moved(self, event: Moved) -> list[dict[str, Any]]:
        """vLLM's default form: one hash each, and in no order."""
        form = {**_BARE, "medium": event.medium}
        if event.medium == "STORAGE":
            if not (self._folder and self._folder.enable_kv_events):
                return []
            form |= {"locality": self._folder.locality} if self._folder.locality else {}
        stored = [{**form, "block_hashes": [key]} for key in sorted(event.stored)]
        return [_removed(event.removed, event.medium), *stored] if event.removed else stored


def _of_rank(endpoint: str, rank: int) -> str:
    """Return the address that vLLM's rule gives a rank. Raises StartError."""
    if not rank or endpoint.endswith(":0"):
        return endpoint
    if "inproc" in endpoint:
        return f"{endpoint}_dp{rank}"
    address, _, port = endpoint.rpartition(":")
    if not ("tcp" in address and port.isdecimal()):
        raise StartError(f"several ranks cannot publish KV events at {endpoint}")
    return f"{address}:{int(port) + rank}"


def _removed(keys: list[int], medium: str) -> dict[str, Any]:
    return {"type": "BlockRemoved", "block_hashes": keys, "medium": medium, "group_idx": 0}


def _bind(socket: zmq.Socket[Any], endpoint: str) -> str:
    socket.bind(endpoint)
    chosen = endpoint.endswith((":0", ":*"))
    return socket.getsockopt_string(zmq.LAST_ENDPOINT) if chosen else endpoint
