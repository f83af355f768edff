"""Text to token ids and back."""

from collections.abc import Iterable

import numpy as np
from jaxtyping import Int


class ByteTokenizer:
    """One token per UTF-8 byte, and no special tokens."""

    name = "bytes"
    vocabulary_size = 256

    def encode(self, text: str) -> Int[np.ndarray, " length"]:
        return np.frombuffer(text.encode(), np.uint8).astype(np.int32)

    def decode(self, ids: Iterable[int]) -> str:
        """Bytes that are not valid UTF-8 become U+FFFD."""
        return bytes(int(i) for i in ids).decode(errors="replace")
