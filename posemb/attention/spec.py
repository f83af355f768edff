"""Describes what one layer's attention needs, and what a backend offers."""

import dataclasses
from collections.abc import Callable, Collection
from typing import NamedTuple

from posemb.attention.hooks import KeySide, Offset, QuerySide
from posemb.attention.masks import Mask
from posemb.attention.operands import Operands
from posemb.attention.tile_schedule import Scalar
from posemb.position import Outputs, Position, Project, hook_of

SUMMED = frozenset({"score_as_gates", "bias_as_slopes"})  # the forms that give log gates
CHAINED = SUMMED | {"score_as_reflections", "weights_as_sticks"}  # need causal, consecutive keys
HOOKED = frozenset({"score_as_pairs", "mix_as_pairs", "weights_as_sticks"})  # these call the hooks
ON_PAIRS = frozenset({"bias", "score", "weights", "mix"})
# What a layer may need besides causal or full attention, and why a backend without it refuses.
FEATURES = {
    "dropout": "it has no attention dropout",
    "soft_cap": "it has no soft cap",
    "learned_sinks": "it has no learned sinks",
    "sinks": "it has no sinks",
    "blocks": "it has no mask of blocks",
    "prefix": "it has no mask of a prefix",
    "cross": "it has no cross attention",
    "automatic_sharding": "on a mesh it must be called under jax.shard_map with check_vma=False",
    "typed_sharding": "it cannot run on explicit mesh axes, or under check_vma=True",
    "packing": "it has no padding or packing",
    "causal_window": "it has no window",
    "two_sided_window": "its windows look only back",
}


@dataclasses.dataclass(frozen=True)
class Spec:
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
    cross_sinks: bool = False  # a shard's queries cross to the whole row, whose mask may have sinks
    dropout: bool = False
    capped: bool = False
    learned_sinks: bool = False
    partitioned: bool = False  # whether JAX shards it automatically, or checks its sharding
    typed: bool = False  # whether its sharding is part of its type, which loops would have to keep

    @property
    def plain(self) -> bool:
        return not self.hooks & ON_PAIRS

    @property
    def span(self) -> int:
        return min(self.queries, self.keys) if self.cross else self.keys

    @property
    def few_queries(self) -> bool:
        """Whether most queries are unwanted. Tiles and kernels would compute them all anyway."""
        return not self.cross and 4 * self.queries < self.keys

    @property
    def features(self) -> list[str]:
        mask = self.mask
        needs = {
            "dropout": self.dropout,
            "soft_cap": self.capped,
            "learned_sinks": self.learned_sinks,
            "sinks": mask.sinks or self.cross_sinks,
            "blocks": mask.block,
            "prefix": self.prefix,
            "cross": self.cross,
            "automatic_sharding": self.partitioned,
            "typed_sharding": self.typed,
            "packing": self.segmented,
            "causal_window": mask.window and mask.causal,
            "two_sided_window": mask.window and not mask.causal,
        }
        return [feature for feature in FEATURES if needs[feature]]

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


class Call(NamedTuple):
    """One layer's attention, for a backend that calls the method's hooks."""

    method: Position
    queries: QuerySide
    keys: KeySide
    mask: Mask
    project: Project | None
    consecutive: bool  # whether each document's positions are

    def offset(self, first_query: Scalar, first_key: Scalar) -> Offset:
        """For a tile that starts this far into the queries and keys. The queries end the row."""
        unwanted = self.keys.k.shape[1] - self.queries.q.shape[1]
        return unwanted + first_query - first_key if self.consecutive else None


Kernel = Callable[[Operands], Outputs]


@dataclasses.dataclass(frozen=True)
class Backend:
    """What a file of `backends/` can run. Whatever it does not declare here is refused.

    It has either `with_hooks`, which serves every method, or a `kernel`, which takes the method's
    terms as arrays and so serves only those that have one of its `forms`. One with both uses
    `with_hooks` for the forms in `HOOKED`.
    """

    platforms: Collection[str]
    features: Collection[str]
    with_hooks: Callable[[Call], Outputs] | None = None
    kernel: Kernel | None = None
    forms: Collection[str] = ()
    dtypes: Collection[str] | None = None  # None for any
    oldest_card: tuple[int, int] = (0, 0)  # an NVIDIA card's compute capability
    limit: Callable[[Spec, frozenset[str]], str | None] | None = None  # any other reason to refuse

    def forms_for(self, spec: Spec) -> frozenset[str]:
        """Returns the hooks and forms that the kernel would call, with one for each hook."""
        usable = spec.hooks.intersection(self.forms)
        if spec.mask.sinks or not spec.mask.causal:
            usable -= CHAINED
        return frozenset({hook_of(form): form for form in sorted(usable)}.values())

    def calls_hooks(self, spec: Spec) -> bool:
        return not self.kernel or bool(self.forms_for(spec) & HOOKED)

    def refusal(self, spec: Spec, platform: str) -> str | None:
        """Returns the first reason why it cannot run this layer, or None if it can."""
        forms, calls_hooks = self.forms_for(spec), self.calls_hooks(spec)
        if platform not in self.platforms:
            return f"it does not run on a {platform.upper()}"
        if self.kernel and (unmet := (spec.hooks & ON_PAIRS) - set(map(hook_of, forms))):
            return f"it cannot run the method's `{min(unmet)}` hook"
        placeless = {"score_as_gates", "score_as_reflections"}
        if "positions" in spec.hooks and not calls_hooks and forms - placeless:
            return "it needs consecutive positions for a bias"
        if lacking := [feature for feature in spec.features if feature not in self.features]:
            return FEATURES[lacking[0]]
        if not calls_hooks and spec.capped and "score" in spec.hooks:
            return "it cannot cap the method's `score` hook"
        if self.dtypes and spec.dtype not in self.dtypes:
            return f"it needs model.dtype={' or '.join(self.dtypes)}"
        return self.limit(spec, forms) if self.limit else None
