"""A tokenizer's `tokenizer.json`, changed as transformers 5 changes it when vLLM loads it.

Some of transformers' classes keep only the file's vocabulary and post-processor, and split text by
rules of their own. The two whose rules differ from common files are followed here.
`add_bos_token` and `add_eos_token` need no step: beside a tokenizer.json, transformers drops them.
"""

from collections.abc import Mapping
from typing import Any

import msgspec

# transformers ignores the class that a config names for many other model types.
_TYPES_THAT_KEEP_THEIR_CLASS = frozenset(
    {None, "llama", "idefics", "idefics2", "idefics3", "codegen", "dbrx", "opt", "phi"}
    | {"gpt2", "gpt_neo", "gptj", "starcoder2"}
)
_SPACE = "▁"


def adapt_definition(
    text: str, config: Mapping[str, Any], model_type: str | None
) -> dict[str, Any]:
    """The file's top-level entries; `model`, which is large, is left unparsed."""
    entries = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
    definition: dict[str, Any] = {
        name: raw if name == "model" else msgspec.json.decode(raw) for name, raw in entries.items()
    }
    definition |= {"truncation": None, "padding": None}
    if model_type not in _TYPES_THAT_KEEP_THEIR_CLASS:
        return definition
    decoders = _steps(definition.get("decoder"))
    match str(config.get("tokenizer_class")).removesuffix("Fast"):
        case "GPT2Tokenizer" if "ByteLevel" in decoders:
            return definition | _gpt2_rules(config)
        case "LlamaTokenizer" if "ByteFallback" in decoders:
            return definition | _llama_rules(config)
    return definition


def _steps(decoder: Mapping[str, Any] | None) -> list[str]:
    return [step["type"] for step in decoder.get("decoders", [decoder])] if decoder else []


def _gpt2_rules(config: Mapping[str, Any]) -> dict[str, Any]:
    """This drops, for one, SmolLM's rule that splits digits apart."""
    split = {
        "type": "ByteLevel",
        "add_prefix_space": bool(config.get("add_prefix_space")),
        "trim_offsets": True,
        "use_regex": True,
    }
    return {"normalizer": None, "pre_tokenizer": split}


def _llama_rules(config: Mapping[str, Any]) -> dict[str, Any]:
    """Llama 2's file puts a space after each special token; the class does so only if `legacy`."""
    prefix = config.get("add_prefix_space") is not False
    scheme = ("always" if config.get("legacy") else "first") if prefix else "never"
    split = {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": scheme, "split": False}
    steps: list[dict[str, Any]] = [
        {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if prefix:
        steps.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    decoder = {"type": "Sequence", "decoders": steps}
    return {"normalizer": None, "pre_tokenizer": split, "decoder": decoder}
