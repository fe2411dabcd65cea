"""`python -m tests.fuzz TARGET CORPUS [libFuzzer's flags]`, or a saved input in place of CORPUS."""

import importlib
import sys
from contextlib import suppress
from pathlib import Path
from random import Random

import atheris

name, corpus, *flags = sys.argv[1:]
with atheris.instrument_imports(include=["prefixgate"]):
    target = importlib.import_module(f"tests.fuzz.{name}")


def mutate(data, max_size, seed):
    rng = Random(seed)
    if rng.random() < 0.6:
        with suppress(ValueError, TypeError, OverflowError, RecursionError):  # Not well formed.
            return target.mutate(data, rng)[:max_size]
    return atheris.Mutate(data, max_size)


if not Path(corpus).is_file():
    Path(corpus).mkdir(parents=True, exist_ok=True)
    for number, example in enumerate(target.SEEDS):
        Path(corpus, f"seed-{number}").write_bytes(example)
atheris.Setup([sys.argv[0], *flags, corpus], target.check, custom_mutator=mutate)
atheris.Fuzz()
