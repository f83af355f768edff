"""Checks a checkpoint's safetensors files by their headers, and reads them a slice at a time."""

import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import NamedTuple

import ml_dtypes  # noqa: F401 (teaches NumPy the name bfloat16, which safetensors asks for)
import numpy as np
from jax.typing import DTypeLike
from safetensors import SafetensorError, safe_open

from posemb.errors import UsageError, require
from posemb.pretrained.layout import Slot
from posemb.system.mesh import Part

FLOATS = ("F64", "F32", "F16", "BF16")
# Masks and frequencies that older versions of transformers saved, and that it now recomputes,
# and a cross-attention bias in the first T5 checkpoints that it ignores.
BUFFER = re.compile(
    r".*\.((attn|attention)\.(masked_)?bias|rotary_emb\.inv_freq)"
    r"|decoder\.block\.0\.layer\.1\.EncDecAttention\.relative_attention_bias\.weight"
)
MOST_NAMED = 6


class Header(NamedTuple):
    path: Path
    name: str  # as stored
    shape: tuple[int, ...]
    dtype: str


def require_no_faults(heading: str, faults: Mapping[str, Collection[str]]) -> None:
    """Raises one error that lists, for each kind of fault, the first few tensors that have it."""
    lines = []
    for fault, names in faults.items():
        more = f" and {len(names) - MOST_NAMED} more" if len(names) > MOST_NAMED else ""
        if names:
            lines.append(f"{fault}: {', '.join(list(names)[:MOST_NAMED])}{more}")
    require(not lines, "\n  ".join([heading, *lines]))


class Tensors:
    def __init__(self, owner: str, shards: list[Path], rename: Callable[[str], str | None]) -> None:
        """`rename` gives a stored name without its prefix, or None if it is of another model."""
        self.owner = owner
        self.headers: dict[str, Header] = {}
        for path in shards:
            for header in _headers(path):
                if (name := rename(header.name)) is None:
                    continue
                require(name not in self.headers, f"{owner} stores {name} twice. Save it again.")
                self.headers[name] = header

    def check(self, slots: list[Slot]) -> None:
        """Raises unless every slot has a tensor of its shape, and every tensor is used."""
        missing = dict.fromkeys(slot.name for slot in slots if not self._holders(slot))
        used = {name: slot for slot in slots for name in self._holders(slot)}
        unused = [
            header.name
            for name, header in self.headers.items()
            if name not in used and not BUFFER.fullmatch(name)
        ]
        headers = [(self.headers[name], slot.stored_shape) for name, slot in used.items()]
        faults = {
            "missing": missing,
            "unused": unused,
            "of the wrong shape": [
                f"{h.name} is {list(h.shape)}, not {list(shape)}"
                for h, shape in headers
                if h.shape != shape
            ],
            "quantized": [f"{h.name} is {h.dtype}" for h, _ in headers if h.dtype not in FLOATS],
        }
        heading = f"The weights of {self.owner} are not those of the language model"
        require_no_faults(f"{heading} that its config.json describes.", faults)

    def read(self, slots: list[Slot], dtype: DTypeLike, part: Part) -> np.ndarray:
        """Reads a slice of one of our arrays, which has one slot, or one for each expert."""
        rank = len(slots[0].shape)
        experts, within = part[:-rank], part[-rank:]
        chosen = slots[experts[0]] if experts else slots
        sizes = [len(range(n)[cut]) for n, cut in zip(slots[0].shape, within, strict=True)]
        array = np.empty((len(chosen), *sizes), dtype)
        for row, slot in zip(array, chosen, strict=True):
            row[...] = self._read(slot, within)
        return array if experts else array[0]

    def _read(self, slot: Slot, part: Part) -> np.ndarray:
        (first, *copies), needed = self._holders(slot), slot.stored_part(part)
        stored = self._load(first, needed)
        for copy in copies:
            require(
                np.array_equal(stored, self._load(copy, needed)),
                f"config.json of {self.owner} ties {copy} to {first}, but they differ. "
                "If they should, set tie_word_embeddings to false in a local copy.",
            )
        return slot.read(stored, part)

    def _holders(self, slot: Slot) -> list[str]:
        names = (module + slot.suffix for module in (slot.source.name, *slot.source.copies))
        return [name for name in names if name in self.headers]

    def _load(self, name: str, part: Part) -> np.ndarray:
        # An open file keeps every page that was read in this process's memory.
        header = self.headers[name]
        with safe_open(header.path, "np") as file:
            return file.get_slice(header.name)[part]


def _headers(path: Path) -> list[Header]:
    try:
        with safe_open(path, "np") as file:
            views = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            return [Header(path, n, tuple(v.get_shape()), v.get_dtype()) for n, v in views.items()]
    except (SafetensorError, OSError) as error:
        raise UsageError(f"Cannot read {path} ({error}). Delete it and get it again.") from None
