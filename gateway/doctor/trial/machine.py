"""What a bug report should say of the machine. Nothing here names it or its user."""

import asyncio
import platform
import subprocess
from collections import Counter
from contextlib import suppress
from importlib.metadata import version

_ANSWER_S = 20


async def described() -> str:
    gpus = Counter(await _of_each_gpu("name,memory.total,driver_version"))
    listed = "; ".join(f"{count} x {name}" for name, count in gpus.items())
    system = f"{platform.system()} {platform.machine()}, Python {platform.python_version()}"
    return f"prefixgate {version('prefixgate')} on {system}. NVIDIA GPUs: {listed or 'none seen'}."


async def used_mib() -> int | None:
    """On all GPUs together."""
    sizes = [line.removesuffix(" MiB") for line in await _of_each_gpu("memory.used")]
    return sum(map(int, sizes)) if sizes and all(map(str.isdigit, sizes)) else None


async def _of_each_gpu(fields: str) -> list[str]:
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
    with suppress(OSError, subprocess.SubprocessError):
        output = await asyncio.to_thread(subprocess.check_output, command, timeout=_ANSWER_S)
        return output.decode(errors="replace").splitlines()
    return []
