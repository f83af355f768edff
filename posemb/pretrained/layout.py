"""Says where in a checkpoint each of our parameters lies. Import and export both follow it."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from posemb.system.mesh import Part


@dataclasses.dataclass(frozen=True)
class Source:
    """The checkpoint's module for one of ours. `{expert}` in its name stands for each expert.

    Where our side names a parameter and not a module, this names a tensor, in full.
    """

    name: str
    inputs_first: bool = False  # GPT-2 stores a matrix as we do, and PyTorch stores its transpose
    # A fused module's outputs form `groups` equal groups, each split in the ratio `shares`.
    shares: tuple[int, ...] = (1,)
    part: int = 0  # which of those shares is ours
    groups: int = 1
    # Other names under which a tied tensor may be stored, instead or as well.
    copies: tuple[str, ...] = ()
    offset: float = 0  # ours is the stored value plus this: Gemma stores a norm's gain minus 1


Sources = Mapping[str, Source | str]
QKV = ("attention.query", "attention.key", "attention.value")


def fused(ours: tuple[str, ...], whole: Source, shares: tuple[int, ...] = ()) -> dict[str, Source]:
    shares = shares or (1,) * len(ours)
    return {n: dataclasses.replace(whole, shares=shares, part=i) for i, n in enumerate(ours)}


def blocks(layers: int, theirs: str, within: Sources, stack: str = "decoder") -> dict[str, Source]:
    """Repeats one block's sources for each layer, under the checkpoint's prefix `theirs`."""
    sources = {ours: _source(source) for ours, source in within.items()}
    return {
        f"{stack}.blocks.{n}.{ours}": dataclasses.replace(s, name=f"{theirs}.{n}.{s.name}")
        for n in range(layers)
        for ours, s in sources.items()
    }


def _source(source: Source | str) -> Source:
    return Source(source) if isinstance(source, str) else source


@dataclasses.dataclass(frozen=True)
class Slot:
    """One array of ours, or one expert's share of it, within one stored tensor."""

    source: Source
    suffix: str  # .weight, .bias or nothing
    shape: tuple[int, ...]  # ours
    is_matrix: bool
    is_filter: bool = False  # PyTorch's is [channels, 1, taps], with the farthest token first

    @property
    def name(self) -> str:
        return self.source.name + self.suffix

    @property
    def stored_shape(self) -> tuple[int, ...]:
        shares = self.source.shares
        outputs = self.shape[-1] * sum(shares) // shares[self.source.part]
        if self.is_filter:
            return outputs, 1, self.shape[0]
        shape = (*self.shape[:-1], outputs)
        return shape[::-1] if self._transposed else shape

    def stored_part(self, part: Part) -> Part:
        """The stored slice to read for this slice of ours. A fused tensor gives all outputs."""
        if self.is_filter:
            return (slice(None),) * 3
        needed = (*part[:-1], slice(None)) if self._is_fused else part
        return needed[::-1] if self._transposed else needed

    def read(self, stored: np.ndarray, part: Part) -> np.ndarray:
        """Converts the slice that `stored_part` names into this slice of our array."""
        view = self._view(stored)
        ours = view.reshape(*view.shape[:-3], -1)
        if self.is_filter:
            return ours[part]
        ours = ours[..., part[-1]] if self._is_fused else ours
        return ours.astype(np.float32) + self.source.offset if self.source.offset else ours

    def write(self, stored: np.ndarray, ours: np.ndarray) -> None:
        view = self._view(stored)
        ours = ours.astype(np.float32) - self.source.offset if self.source.offset else ours
        view[...] = ours.reshape(view.shape)

    @property
    def _is_fused(self) -> bool:
        return len(self.source.shares) > 1

    @property
    def _transposed(self) -> bool:
        return self.is_matrix and not self.source.inputs_first

    def _view(self, stored: np.ndarray) -> np.ndarray:
        shares, part = self.source.shares, self.source.part
        stored = stored.T if self._transposed else stored
        stored = stored[:, 0, ::-1].T if self.is_filter else stored
        runs = stored.reshape(*stored.shape[:-1], self.source.groups, sum(shares), -1)
        return runs[..., sum(shares[:part]) : sum(shares[: part + 1]), :]


def slots(sources: Sources, name: str, shape: tuple[int, ...]) -> list[Slot]:
    """Finds our parameter `name` in the checkpoint, as one slot or one for each expert."""
    module, _, leaf = name.rpartition(".")
    if name in sources:
        return [Slot(_source(sources[name]), "", shape, False, is_filter=leaf == "taps")]
    source = _source(sources[module])
    suffix, is_matrix = ".bias" if leaf == "bias" else ".weight", leaf == "kernel"
    if "{expert}" not in source.name:
        return [Slot(source, suffix, shape, is_matrix)]
    each = (dataclasses.replace(source, name=source.name.format(expert=n)) for n in range(shape[0]))
    return [Slot(one, suffix, shape[1:], is_matrix) for one in each]
