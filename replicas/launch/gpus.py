"""Finds out which GPUs and which vLLM an engine has, and keeps track of who holds each GPU."""

import asyncio
import os
import re
import shutil
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from prefixgate.replicas.tasks import Changes

_LIST_TIMEOUT_S = 180  # Importing torch from a cold disk is slow.
_COUNT_WITH_TORCH = "import torch; print('gpus:', torch.cuda.device_count())"
_VLLM_VERSION = (  # Builds go by several names, and importing vLLM takes seconds.
    "import importlib.util as u, runpy; home = u.find_spec('vllm').submodule_search_locations[0]; "
    "print('vllm:', runpy.run_path(home + '/_version.py')['__version__'])"
)
_PYTHON = r"(?:[^\s\"']*/)?python[\d.]*"
# The second form is what pip writes when the interpreter's path is long or has a space.
_SHEBANG = re.compile(
    rf"#! ?(?:\S*/env +)?({_PYTHON})\s|#!/bin/sh\n'''exec' [\"']?(.*?/python[\d.]*)[\"']? "
)


async def list_gpus(program: str, env: Mapping[str, str]) -> tuple[str, ...]:
    """List the GPUs that `program` could use, as CUDA_VISIBLE_DEVICES would name them."""
    setting = env.get("CUDA_VISIBLE_DEVICES")
    visible = None if setting is None else [name.strip() for name in setting.split(",")]
    if python := _interpreter(program, env):
        answer = await _output_of([python, "-c", _COUNT_WITH_TORCH], env)
        if found := re.search(r"^gpus: (\d+)$", answer, re.MULTILINE):
            count = int(found[1])
            names = map(str, range(count)) if visible is None else filter(None, visible[:count])
            return tuple(names)
    return await _ask_driver(visible, env)


async def gpu_bytes(env: Mapping[str, str]) -> int | None:
    """Return the memory of this machine's largest GPU, or None if nvidia-smi does not give it."""
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    sizes = re.findall(r"^ *(\d+) *$", await _output_of(query, env), re.MULTILINE)
    return max(map(int, sizes)) * 2**20 if sizes else None


async def engine_version(program: str, env: Mapping[str, str]) -> str:
    """Return the version of the vLLM that a Python program would load.

    For any other program, return its size and time, which at least change when it is replaced.
    """
    if python := _interpreter(program, env):
        answer = await _output_of([python, "-c", _VLLM_VERSION], env)
        if found := re.search(r"^vllm: (.+)$", answer, re.MULTILINE):
            return found[1]
    facts = os.stat(program)  # noqa: PTH116
    return f"{facts.st_size} {facts.st_mtime_ns}"


def _interpreter(program: str, env: Mapping[str, str]) -> str | None:
    """Return the Python that runs `program`, or None if it is not a Python program."""
    if re.fullmatch(_PYTHON, Path(program).name):
        return program
    with suppress(OSError), Path(program).open("rb") as file:
        if found := _SHEBANG.match(os.fsdecode(file.read(1024))):
            return shutil.which(found[1] or found[2], path=env.get("PATH"))
    return None


async def _ask_driver(visible: list[str] | None, env: Mapping[str, str]) -> tuple[str, ...]:
    answer = await _output_of(
        ["nvidia-smi", "--query-gpu=index,uuid", "--format=csv,noheader"], env
    )
    uuids = dict(re.findall(r"^(\d+), *(\S+)", answer, re.MULTILINE))
    if visible is None or not uuids:
        return tuple(uuids)

    def exists(name: str) -> bool:
        by_uuid = name.startswith("GPU-") and any(uuid.startswith(name) for uuid in uuids.values())
        return name in uuids or by_uuid or name.startswith("MIG-")

    return tuple(takewhile(exists, visible))  # CUDA, too, stops at the first that it cannot find.


async def _output_of(argv: Sequence[str], env: Mapping[str, str]) -> str:
    """Run a program and return its output, or "" if it is missing or stuck."""
    pipe, nowhere = asyncio.subprocess.PIPE, asyncio.subprocess.DEVNULL
    try:
        process = await asyncio.create_subprocess_exec(
            *argv, env=dict(env), stdin=nowhere, stdout=pipe, stderr=nowhere
        )
    except OSError:
        return ""
    try:
        async with asyncio.timeout(_LIST_TIMEOUT_S):
            return (await process.communicate())[0].decode(errors="replace")
    except TimeoutError:
        return ""
    finally:
        if process.returncode is None:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()


def host_of(gpu: str) -> str:
    """A GPU on a Ray node is named `DEVICE@HOST`. One on this machine has no host."""
    return gpu.partition("@")[2]


def device_of(gpu: str) -> str:
    return gpu.partition("@")[0]


@dataclass(slots=True, frozen=True)
class Need:
    """What one replica needs: so many GPUs, or a fraction of one, among these."""

    amount: float = 0
    among: tuple[str, ...] = ()

    def besides(self, gpus: Collection[str]) -> "Need":
        return Need(self.amount, tuple(gpu for gpu in self.among if gpu not in gpus))


class GpuLedger:
    """Records which share of which GPU each replica holds."""

    def __init__(self) -> None:
        self.changes = Changes()
        self._held: dict[object, tuple[tuple[str, ...], float]] = {}  # GPUs, and the share of each.
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    def take(self, holder: object, need: Need) -> tuple[str, ...] | None:
        """Exchange what `holder` has, keeping the same GPUs if possible. None if there is no room.

        Fractions are packed, which leaves whole GPUs for the replicas that need them.
        """
        gpus = self.fit(need, without=[holder], prefer=self.held(holder))
        self.release(holder)
        if gpus is not None:
            self.keep(holder, gpus, need)
        return gpus

    def fit(
        self, need: Need, without: Collection[object] = (), prefer: Collection[str] = ()
    ) -> tuple[str, ...] | None:
        """Return the GPUs that `take` would give if the holders in `without` were gone."""
        used: Counter[str] = Counter()
        for holder, (gpus, share) in self._held.items():
            if holder not in without:
                used.update(dict.fromkeys(gpus, share))
        share, count = min(need.amount, 1), max(int(need.amount), 1) if need.amount else 0
        fitting = [gpu for gpu in need.among if used[gpu] + share <= 1 + 1e-9]
        fitting.sort(key=lambda gpu: (gpu not in prefer, -used[gpu]))
        by_host: defaultdict[str, list[str]] = defaultdict(list)  # All must be on one machine.
        for gpu in fitting:
            (chosen := by_host[host_of(gpu)]).append(gpu)
            if len(chosen) == count:
                return tuple(sorted(chosen, key=need.among.index))
        return None if count else ()

    def in_use(self) -> set[str]:
        return {gpu for gpus, _ in self._held.values() for gpu in gpus}

    def held(self, holder: object) -> tuple[str, ...]:
        return self._held.get(holder, ((), 0))[0]

    def keep(self, holder: object, gpus: tuple[str, ...], need: Need) -> None:
        """Record that `holder` has these GPUs, without checking that there is room."""
        self._held[holder] = gpus, min(need.amount, 1)

    def release(self, holder: object) -> None:
        if self._held.pop(holder, None):
            self.changes.notify()

    @asynccontextmanager
    async def turn(self, gpus: Sequence[str]) -> AsyncIterator[None]:
        """Let one engine at a time start or stop on a GPU, or vLLM's memory profiling fails."""
        async with AsyncExitStack() as stack:
            for gpu in sorted(gpus):
                await stack.enter_async_context(self._turns[gpu])
            yield
