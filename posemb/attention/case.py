"""Describes one layer's attention, and says which backends can run it."""

import dataclasses
from typing import Literal

from posemb.attention.masks import Mask
from posemb.position import hook_of

Backend = Literal["auto", "dense", "strips", "tiles", "cudnn", "splash", "pallas"]

# Dense attention and strips call a method's hooks. The others need its logits in these forms.
FORMS = {
    "tiles": {"bias", "score_as_gates", "score_as_reflections"},
    "pallas": {"bias", "score_as_gates"},
    "cudnn": {"bias", "score_as_bias"},
    "splash": {"bias_as_slopes", "bias_as_product", "score_as_gates"},
}
SUMMED = frozenset({"score_as_gates", "bias_as_slopes"})  # the forms that give log gates
CHAINED = SUMMED | {"score_as_reflections"}  # these need causal, consecutive keys
PLATFORMS = {"cudnn": ("gpu",), "pallas": ("gpu", "cpu"), "splash": ("tpu", "cpu")}
PAIRWISE = frozenset({"bias", "score", "weights", "mix"})
LONGEST_DENSE_BIAS = 2048
# Splash keeps 3 bytes for each pair of 512-token blocks in a TPU's 1 MiB of scalar memory.
LONGEST_SPLASH = 1 << 18


@dataclasses.dataclass(frozen=True)
class Case:
    """Everything that the choice of a backend depends on."""

    mask: Mask
    hooks: frozenset[str]  # includes the method's kernel forms
    queries: int  # how many of the last queries are wanted
    keys: int
    heads: tuple[tuple[int, ...], ...]  # (number of heads, width) for each of q, k and v
    dtype: str
    segmented: bool = False
    prefix: bool = False
    cross: bool = False
    dropout: bool = False
    capped: bool = False
    learned_sinks: bool = False
    partitioned: bool = False  # whether JAX shards it automatically, or checks its sharding

    @property
    def plain(self) -> bool:
        return not self.hooks & PAIRWISE

    @property
    def span(self) -> int:
        return min(self.queries, self.keys) if self.cross else self.keys

    @property
    def few_queries(self) -> bool:
        """Whether most queries are unwanted. Tiles and kernels would compute them all anyway."""
        return not self.cross and 4 * self.queries < self.keys

    @property
    def kind(self) -> str:
        """Names this kind of layer for messages and records, such as "causal+bias"."""
        name = "causal" if self.mask.causal else "prefix" if self.prefix else "bidirectional"
        traits = {
            "bias": "bias" in self.hooks,
            "scores": "score" in self.hooks,
            "window": self.mask.window,
            "blocks": self.mask.block,
        }
        words = "+".join(["cross" if self.cross else name, *filter(traits.get, traits)])
        return f"{words} (last queries)" if self.few_queries else words

    def forms(self, backend: str) -> frozenset[str]:
        """Returns the hooks and forms that this backend would call."""
        unbroken = self.mask.causal and not self.mask.sinks
        usable = sorted(self.hooks & (FORMS[backend] if unbroken else FORMS[backend] - CHAINED))
        return frozenset({hook_of(form): form for form in usable}.values())  # one for each hook

    def refusal(self, backend: str, platform: str) -> str | None:
        """Returns the first reason why this backend cannot run the case, or None if it can."""
        if backend not in FORMS:
            return None
        mask, forms = self.mask, self.forms(backend)
        unmet = (self.hooks & PAIRWISE) - set(map(hook_of, forms))
        library, cudnn = backend in ("cudnn", "splash"), backend == "cudnn"
        widths = {width for _, width in self.heads}
        reasons = {
            f"it does not run on a {platform.upper()}": platform
            not in PLATFORMS.get(backend, (platform,)),
            f"it cannot run the method's `{min(unmet, default='')}` hook": unmet,
            "it needs consecutive positions for a bias": "positions" in self.hooks
            and forms - {"score_as_gates", "score_as_reflections"},
            "it cannot combine a bias with reflections": {"bias", "score_as_reflections"} <= forms,
            "it has no attention dropout": self.dropout,
            "it has no soft cap": self.capped and backend != "tiles",
            "it cannot cap the method's `score` hook": self.capped and "score" in self.hooks,
            "it has no learned sinks": self.learned_sinks and cudnn,
            "it drops a constant from this bias, which learned sinks need": self.learned_sinks
            and "bias_as_product" in forms,
            "it has no sinks": mask.sinks and backend != "tiles",
            "it has no mask of blocks or of a prefix": library and (mask.block or self.prefix),
            "it has no cross attention": library and self.cross,
            "it needs model.dtype=bfloat16": cudnn and self.dtype != "bfloat16",
            "it needs q, k and v of one width, a multiple of 8 up to 256": cudnn
            and (len(widths) > 1 or any(width % 8 or width > 256 for width in widths)),
            "on a mesh it must be called under jax.shard_map with check_vma=False": self.partitioned
            and backend in ("pallas", "splash"),
            "it has no padding or packing": cudnn and self.segmented,
            "its windows look only back": cudnn and mask.window and not mask.causal,
            f"it takes a bias only at even lengths up to {LONGEST_DENSE_BIAS:,}": cudnn
            and forms
            and (self.keys % 2 or self.keys > LONGEST_DENSE_BIAS),
            f"its tables of blocks fit only up to {LONGEST_SPLASH:,} tokens": backend == "splash"
            and self.keys > LONGEST_SPLASH,
        }
        return next(filter(reasons.get, reasons), None)
