"""A Hugging Face tokenizer, set up as vLLM's is, on tokenizers 0.22, 0.23 or 1.x."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import msgspec
import tokenizers

from prefixgate.routing.prompt.model_files import read_config, read_object, read_text
from prefixgate.routing.prompt.options import TokenizerUnavailable

# transformers ignores the class that a config names for many other model types.
_TYPES_THAT_KEEP_THEIR_CLASS = frozenset(
    {None, "llama", "idefics", "idefics2", "idefics3", "codegen", "dbrx", "opt", "phi"}
    | {"gpt2", "gpt_neo", "gptj", "starcoder2"}
)
_SPACE = "▁"

_COMPILES = hasattr(tokenizers.Tokenizer, "compile")  # Version 1 and later.
_ID_LIMIT = 2**32
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


# transformers 5 changes a `tokenizer.json` when vLLM loads it, and the next function does the same.
# Some of its classes keep only the file's vocabulary and post-processor, and split text by rules of
# their own. The two whose rules differ from common files are followed here. `add_bos_token` and
# `add_eos_token` need no step: beside a tokenizer.json, transformers drops them.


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


class Tokenizer:
    """Never changes once built, so any number of threads may share one."""

    speed = 4 if _COMPILES else 1  # At least this many times that of tokenizers 0.x.

    def __init__(
        self, definition: str, config: Mapping[str, Any], model: Mapping[str, Any]
    ) -> None:
        """Build it from the text of `tokenizer.json`, `tokenizer_config.json` and `config.json`."""
        # `bos_token` and its like, which templates read as variables.
        self.named_tokens = dict(_named_tokens(config))
        self._split_special = bool(config.get("split_special_tokens"))
        self._backend = _build(
            adapt_definition(definition, config, model.get("model_type")), config
        )
        self.vocab_size: int = self._backend.get_vocab_size()
        added = _added_tokens(self._backend)
        self.special_ids = frozenset(id_ for id_, token in added.items() if token.special)
        self.bos_id = self._named_id("bos_token", config, model)
        self.eos_id = self._named_id("eos_token", config, model)
        # The ids that `add_special_tokens` puts around a text.
        self.added_before, self.added_after = self._wrapping()

    @classmethod
    def from_folder(cls, path: str | Path) -> Self:
        """Raises TokenizerUnavailable."""
        file = Path(path) / "tokenizer.json"
        if not file.exists():
            raise TokenizerUnavailable(
                f"{path} has no tokenizer.json. Set the model's `tokenizer` to a folder or hub id "
                "that has one; `save_pretrained` of a transformers tokenizer writes it."
            )
        definition, config = read_text(file), read_config(file.parent)
        model = read_object(file.with_name("config.json"))
        try:
            return cls(definition, config, model)
        except Exception as error:  # tokenizers 0.x raises nothing narrower.
            raise TokenizerUnavailable(
                f"tokenizers {tokenizers.__version__} cannot load {file}: {error}"
            ) from error

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """Releases the GIL. Raises UnicodeEncodeError for a lone surrogate."""
        if not text.isascii():
            text.encode()  # Each version of the library has another error for this.
        if _COMPILES:
            encoding = self._backend.encode(
                text,
                add_special_tokens=add_special_tokens,
                encode_special_tokens=self._split_special,
            )
        else:  # Only its batch calls release the GIL.
            [encoding] = self._backend.encode_batch_fast(
                [text], add_special_tokens=add_special_tokens
            )
        ids: list[int] = encoding.ids
        return ids

    def clean_cuts(self, text: str) -> list[str]:
        """The added tokens in `text` before which any text can be cut and keep its ids."""
        tokens = list(_added_tokens(self._backend).values())
        if self._split_special or any(token.single_word for token in tokens):
            return []
        spellings = [token.content for token in tokens]
        return [
            token.content
            for token in tokens
            if token.content in text
            and not (token.normalized or token.lstrip or token.content[0].isspace())
            and not any(_may_overlap(other, token.content) for other in spellings)
        ]

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        """An id outside the vocabulary has no text."""
        known = [id_ for id_ in ids if self.token(id_)]
        text: str = self._backend.decode(known, skip_special_tokens=skip_special_tokens)
        return text

    def token(self, id_: int) -> str:
        """The vocabulary's own spelling, such as `Ġthe` or `<0x0A>`; empty if there is none."""
        return (self._backend.id_to_token(id_) if 0 <= id_ < _ID_LIMIT else None) or ""

    def _named_id(
        self, name: str, config: Mapping[str, Any], model: Mapping[str, Any]
    ) -> int | None:
        if name not in config and isinstance(id_ := model.get(f"{name}_id"), int):
            return id_  # Old tokenizers leave the name to their class in transformers.
        text = self.named_tokens.get(name)
        return None if text is None else self._backend.token_to_id(text)

    def _wrapping(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        bare, wrapped = self.encode("a", False), self.encode("a", True)
        start = next(i for i in range(len(wrapped) + 1) if wrapped[i : i + len(bare)] == bare)
        return tuple(wrapped[:start]), tuple(wrapped[start + len(bare) :])


def _may_overlap(other: str, token: str) -> bool:
    """Whether a match of `other` could take in the start of `token`."""
    longer = other != token and token in other
    return longer or any(token.startswith(other[start:]) for start in range(1, len(other)))


def _build(definition: Mapping[str, Any], config: Mapping[str, Any]) -> Any:
    backend: Any = tokenizers.Tokenizer.from_str(msgspec.json.encode(definition).decode())
    by_id = config.get("added_tokens_decoder") or {}
    declared = [by_id[id_] for id_ in sorted(by_id, key=int)]
    backend.add_tokens([_added_token(entry) for entry in declared])
    present = {entry["content"] for entry in [*declared, *definition.get("added_tokens", ())]}
    special = [*dict(_named_tokens(config)).values(), *_unnamed_tokens(config)]
    backend.add_special_tokens([text for text in special if text not in present])
    if _COMPILES:
        return backend.compile()
    backend.encode_special_tokens = bool(config.get("split_special_tokens"))
    return backend


def _added_token(entry: Mapping[str, Any]) -> tokenizers.AddedToken:
    flags = {flag: entry[flag] for flag in _TOKEN_FLAGS if flag in entry}
    return tokenizers.AddedToken(entry["content"], **flags)


def _added_tokens(backend: Any) -> dict[int, tokenizers.AddedToken]:
    return dict(backend.added_tokens if _COMPILES else backend.get_added_tokens_decoder())


def _content(entry: object) -> str | None:
    text = entry.get("content") if isinstance(entry, dict) else entry
    return text if isinstance(text, str) and text else None


def _named_tokens(config: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    extra = config.get("extra_special_tokens")
    entries = {name: entry for name, entry in config.items() if name.endswith("_token")}
    for name, entry in (entries | (extra if isinstance(extra, dict) else {})).items():
        if text := _content(entry):
            yield name, text


def _unnamed_tokens(config: Mapping[str, Any]) -> list[str]:
    entries = config.get("extra_special_tokens") or config.get("additional_special_tokens")
    return list(filter(None, map(_content, entries))) if isinstance(entries, list) else []
