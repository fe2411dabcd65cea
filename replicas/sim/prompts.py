"""From a request to the ids that the simulated model sees, and to what names their blocks."""

from dataclasses import dataclass, field
from typing import Any

from prefixgate.replicas.sim.errors import EngineError
from prefixgate.replicas.sim.flags import Flags
from prefixgate.replicas.sim.params import Body
from prefixgate.routing.prompt.options import RenderError
from prefixgate.routing.prompt.renderer import Rendered, Renderer
from prefixgate.routing.prompt.tokenizer import Tokenizer

IMAGE_TOKENS = 64
_PLACEHOLDERS = ("<|image|>", "<|image_pad|>", "<image>")


@dataclass(slots=True)
class SimPrompt:
    text: str  # Empty if ids were sent.
    ids: list[int]
    images: list[tuple[str, int]] = field(
        default_factory=list
    )  # A digest and where its run starts.
    adapter: str | None = None
    salt: str | None = None
    session: str | None = None  # Goes into the KV events of its blocks.

    def hashed_ids(self) -> list[int]:
        """The ids with each image's digest in place of its placeholders."""
        ids = self.ids.copy()
        for digest, start in self.images:
            halves = divmod(int(digest, 16), 2**32)
            ids[start : start + IMAGE_TOKENS] = halves * (IMAGE_TOKENS // 2)
        return ids

    def extra_keys(self, start: int, end: int) -> list[Any] | None:
        """What KV events say sets the block of those positions apart, besides its ids."""
        keys: list[Any] = [self.adapter] if self.adapter else []
        keys += [(d, at - start) for d, at in self.images if start - IMAGE_TOKENS < at < end]
        if self.salt and not start:
            keys.append(self.salt)
        return keys or None


class Prompts:
    def __init__(self, renderer: Renderer, flags: Flags) -> None:
        self._renderer = renderer
        self._hidden = flags.skip_tokenizer_init
        self._context_tokens = flags.context_tokens
        spelled = (renderer.tokenizer.encode(text, False) for text in _PLACEHOLDERS)
        self._placeholder = next((ids[0] for ids in spelled if len(ids) == 1), 0)

    @property
    def tokenizer(self) -> Tokenizer:
        """Raises ApiError if the engine is meant to have none."""
        if self._hidden:
            raise EngineError("There is no tokenizer, since `skip_tokenizer_init` is set.")
        return self._renderer.tokenizer

    def chat(self, body: Body) -> SimPrompt:
        vocabulary = self.tokenizer.vocab_size
        try:
            rendered = self._renderer.chat(body)
        except RenderError as error:
            raise EngineError(str(error)) from error
        if not rendered.text and max(rendered.ids, default=0) >= vocabulary:
            raise _unknown_id(rendered.ids, "kv_transfer_params.prompt_token_ids")
        return self._expanded(rendered)

    def completion(self, body: Body) -> list[SimPrompt]:
        try:
            rendered = self._renderer.completion(body)
        except RenderError as error:
            raise EngineError(str(error)) from error
        if self._hidden and any(each.text for each in rendered):
            raise EngineError("`skip_tokenizer_init` is set, so the prompt must be token ids.")
        return [SimPrompt(each.text, each.ids) for each in rendered]

    def check_length(self, prompt: SimPrompt) -> None:
        size, most = len(prompt.ids), self._context_tokens
        if not size:
            raise EngineError("The prompt has no tokens.")
        if size >= most:
            raise EngineError(
                f"This model's maximum context length is {most} tokens, and a prompt of {size} "
                "leaves no room for output.",
                "input_tokens" if size > most else "max_tokens",
            )

    def check_ids(self, prompt: SimPrompt) -> None:
        if not prompt.text and max(prompt.ids) >= self._renderer.tokenizer.vocab_size:
            raise _unknown_id(prompt.ids, None)

    def _expanded(self, rendered: Rendered) -> SimPrompt:
        if not rendered.media:
            return SimPrompt(rendered.text, rendered.ids)
        prompt, done = SimPrompt(rendered.text, []), 0
        for span in rendered.media:
            prompt.ids += rendered.ids[done : span.start]
            prompt.images.append((span.digest, len(prompt.ids)))
            prompt.ids += [self._placeholder] * IMAGE_TOKENS
            done = span.stop
        prompt.ids += rendered.ids[done:]
        return prompt


def _unknown_id(ids: list[int], param: str | None) -> EngineError:
    return EngineError(f"Token id {max(ids)} is out of vocabulary", param)
