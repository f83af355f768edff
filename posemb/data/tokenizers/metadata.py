"""What a checkpoint says about its tokenizer and about generation, beyond the vocabulary."""

import dataclasses
from typing import Any

ADDED = "added_tokens_decoder"
LISTS = ("additional_special_tokens", "extra_special_tokens")


@dataclasses.dataclass(frozen=True)
class Metadata:
    """A run keeps this for export. It is not in the tokenizer's digest, so it changes no label."""

    # tokenizer_config.json, with the files beside it merged in, such as the chat template.
    config: dict[str, Any] = dataclasses.field(default_factory=dict)
    # generation_config.json, only for weights that descend from the checkpoint's.
    generation: dict[str, Any] = dataclasses.field(default_factory=dict)

    def token(self, key: str) -> str | None:
        return _content(self.config.get(key))

    @property
    def named_tokens(self) -> list[str]:
        """The tokens that have a role, such as `pad_token`, or are listed as special."""
        tokens = [value for key, value in self.config.items() if key.endswith("_token")]
        for listed in (self.config.get(key) or () for key in LISTS):
            tokens += listed.values() if isinstance(listed, dict) else listed
        return [content for content in map(_content, tokens) if content]

    @property
    def added_ids(self) -> dict[str, int]:
        return {token["content"]: int(i) for i, token in self.config.get(ADDED, {}).items()}

    @property
    def spaces_each_stretch(self) -> bool:
        """Whether SentencePiece puts a space after a special token, as it does before a text."""
        return bool(self.config.get("legacy", True))

    @property
    def end_tokens(self) -> tuple[int, ...]:
        ends = self.generation.get("eos_token_id")
        return (ends,) if isinstance(ends, int) else tuple(ends or ())


def _content(token: Any) -> str | None:
    """A token is written as its text, or as an object that holds it."""
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) else None
