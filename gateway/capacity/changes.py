"""The changes to a model's engine settings that `tune` tries."""

import json
from collections.abc import Iterator, MutableMapping
from typing import Any

import msgspec

from prefixgate.config.engine_args import flag_of, flag_values
from prefixgate.config.errors import SettingsError
from prefixgate.config.models import TENSOR_PARALLEL, ModelSettings
from prefixgate.replicas.wording import some

STEP_TOKENS = "--max-num-batched-tokens"
KV_DTYPE = "--kv-cache-dtype"


class Change(msgspec.Struct, frozen=True, omit_defaults=True):
    """Each field that is not None replaces what the settings say."""

    speculation: str | None = None
    drafts: int | None = None
    step_tokens: int | None = None
    replies: bool | None = None
    gpus: int | None = None
    fp8: bool | None = None

    def in_words(self) -> str:
        return ", ".join(self._parts()) or "as it is"

    def _parts(self) -> Iterator[str]:
        if self.speculation:
            yield f"speculation {self.speculation}" + (
                f" with {self.drafts} drafts" if self.drafts else ""
            )
        if self.step_tokens:
            yield f"{self.step_tokens:,} tokens a step"
        if self.replies is not None:
            yield "replies in tiers" if self.replies else "no replies in tiers"
        if self.gpus:
            yield f"{some(self.gpus, 'GPU')} a replica"
        if self.fp8:
            yield "FP8 KV"

    def applied(self, model: ModelSettings) -> ModelSettings:
        """Raises SettingsError if the result is not valid."""
        data = msgspec.to_builtins(model)
        self.edit(data, model)
        try:
            return msgspec.convert(data, ModelSettings)
        except msgspec.ValidationError as error:
            raise SettingsError(str(error)) from None

    def edit(self, entry: MutableMapping[str, Any], model: ModelSettings) -> None:
        """Make the change in an entry of `models`, which describes `model` so far."""
        if self.speculation:
            long_form = {"method": self.speculation, "tokens": self.drafts}
            entry["speculation"] = long_form if self.drafts else self.speculation
        if self.replies is not None:
            _own(entry, "cache", dict)["replies"] = self.replies
        if self.gpus:
            entry["gpus_per_replica"] = self.gpus
            self._keep_gpus(entry, model, self.gpus)
        if self.gpus and flag_values(model.engine_args, *TENSOR_PARALLEL) is not None:
            _set_flag(entry, TENSOR_PARALLEL, str(self.gpus))
        if self.step_tokens:
            _set_flag(entry, (STEP_TOKENS,), str(self.step_tokens))
        if self.fp8:
            _set_flag(entry, (KV_DTYPE,), "fp8")

    @staticmethod
    def _keep_gpus(entry: MutableMapping[str, Any], model: ModelSettings, gpus: int) -> None:
        """Change the number of replicas, so that they take as many GPUs as before."""

        def scaled(replicas: int) -> int:
            return replicas and max(1, int(replicas * model.gpus_per_replica) // gpus)

        if model.range:
            limits = {"min": scaled(model.range.min), "max": scaled(model.range.max)}
            _own(entry, "replicas", dict).update(limits)
        elif model.most_replicas:
            entry["replicas"] = scaled(model.most_replicas)

    def as_entry(self, model: ModelSettings) -> dict[str, Any]:
        """Return what a model's entry must gain. Its `args` go after the present ones."""
        entry: dict[str, Any] = {}
        self.edit(entry, model)
        return entry

    def as_yaml(self, model: ModelSettings) -> str:
        return "".join(f"{key}: {json.dumps(it)}\n" for key, it in self.as_entry(model).items())


def _own(entry: MutableMapping[str, Any], key: str, kind: type) -> Any:
    """Return the entry's list or mapping to edit, which may have been left out."""
    entry[key] = kind(entry.get(key) or ())
    return entry[key]


def _set_flag(entry: MutableMapping[str, Any], names: tuple[str, ...], value: str) -> None:
    if isinstance(line := entry.get("args"), str) and line.strip():
        # vLLM takes the last of two flags, so a line needs no parsing. It may end in a comment.
        gap = "\n" if "#" in line or "\n" in line else " "
        entry["args"] = f"{line.rstrip()}{gap}{names[0]} {value}"
        return
    args = _own(entry, "args", list)
    places = [place for place, word in enumerate(args) if flag_of(str(word)) in names]
    if not places:
        args.extend([names[0], value])
    elif "=" in args[places[-1]]:
        args[places[-1]] = f"{names[0]}={value}"
    else:
        args[places[-1] + 1] = value
