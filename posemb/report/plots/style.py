"""Gives each curve of a report one look, which it keeps in every figure."""

import collections
import itertools
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

from posemb.report.keys import RunKey

Look = dict[str, Any]  # keyword arguments for Matplotlib's Line2D
CurveKey = tuple[RunKey, bool]  # the flag is set for a shuffled-source control

# Paul Tol's muted scheme and black, which stay distinct under the common colour blindnesses.
# Methods that share a colour have unlike markers: at most one is round and one is a diamond.
STYLES = {
    "learned_absolute": ("#882255", "^"),
    "sinusoidal": ("#CC6677", "v"),
    "axial": ("#AA4499", "D"),
    "rope": ("#332288", "o"),
    "xpos": ("#88CCEE", "p"),
    "alibi": ("#117733", "^"),
    "kerple": ("#44AA99", "P"),
    "sandwich": ("#DDCC77", "h"),
    "relative": ("#999933", "d"),
    "shaw": ("#999933", "o"),
    "transformer_xl": ("#CC6677", "s"),
    "deberta": ("#332288", "D"),
    "ntk": ("#AA4499", "^"),
    "dynamic_ntk": ("#88CCEE", "v"),
    "yarn": ("#882255", "D"),
    "llama3": ("#44AA99", "s"),
    "longrope": ("#DDCC77", "P"),
    "p_rope": ("#332288", "v"),
    "rerope": ("#117733", "s"),
    "self_extend": ("#CC6677", "P"),
    "streaming": ("#999933", "s"),
    "fire": ("#CC6677", "o"),
    "cope": ("#332288", "P"),
    "fox": ("#882255", "s"),
    "stick_breaking": ("#000000", "d"),
    "pope": ("#88CCEE", "D"),
    "dape": ("#117733", "p"),
    "randomized": ("#DDCC77", "v"),
    "pose": ("#44AA99", "d"),
    "logn": ("#AA4499", "v"),
    "scalable_softmax": ("#999933", "^"),
    "interleave": ("#88CCEE", "s"),
    "hard_alibi": ("#DDCC77", "s"),
    "nape": ("#AA4499", "o"),
    "path": ("#88CCEE", "^"),
    "scale_invariant": ("#44AA99", "o"),
    "asentmax": ("#CC6677", "D"),
    "tra": ("#999933", "P"),
    "selective_rope": ("#117733", "v"),
    "fope": ("#882255", "p"),
    "dual_chunk": ("#000000", "s"),
    "mrrope": ("#882255", "P"),
    "length_temperature": ("#117733", "D"),
    "nope": ("#000000", "."),
}
# Other methods draw from Tol's vibrant scheme, and from markers that no built-in one has.
OTHER_COLOURS = ("#EE7733", "#0077BB", "#EE3377", "#CC3311", "#33BBEE", "#777777")
OTHER_STYLES = list(itertools.product(OTHER_COLOURS, "*<>X"))
DASHES = ("-", "--", "-.", ":", (0, (5, 1, 1, 1, 1, 1)), (0, (8, 3)))
LINES = list(itertools.product(("full", "left", "top", "right", "bottom"), DASHES))


def looks_for(methods: Mapping[CurveKey, str]) -> dict[CurveKey, Look]:
    """The method sets colour and marker. Curves of one colour differ in dashes, then in fill."""
    styles, looks = STYLES | _other_styles(methods.values()), {}
    uses: collections.Counter[str] = collections.Counter()
    # Models as trained come first, and so get the solid lines.
    for key, control in sorted(methods, key=lambda one: (one[1], one[0].variant, one[0].label)):
        colour, marker = styles[methods[key, control]]
        fill, dashes = LINES[uses[colour] % len(LINES)]
        uses[colour] += 1
        look = {"color": colour, "marker": marker, "linestyle": dashes, "fillstyle": fill}
        looks[key, control] = look | {"markerfacecolor": "white" if control else colour}
    return looks


def _other_styles(methods: Iterable[str]) -> dict[str, tuple[str, str]]:
    """A user's method, or an encoder/decoder pair, gets the first free style from its hash on."""
    uses, styles = dict.fromkeys(OTHER_STYLES, 0), {}
    for method in sorted(set(methods) - STYLES.keys()):
        start = zlib.crc32(method.encode()) % len(OTHER_STYLES)
        styles[method] = min(OTHER_STYLES[start:] + OTHER_STYLES[:start], key=uses.__getitem__)
        uses[styles[method]] += 1
    return styles
