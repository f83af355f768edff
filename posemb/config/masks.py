"""Sizes the masks that `eval.mask` names from the training length."""

from posemb.config.keys import Flat
from posemb.errors import require
from posemb.models.config import WINDOW_PATTERNS

SINKS = 4  # as in StreamingLLM


def sized_mask(mask: str, flat: Flat, length: int) -> Flat:
    """Returns the keys to change so that no query of any layer sees more than `length` keys.

    A mask of the model's own is kept where it is narrower.
    """
    sinks = flat["model.sinks"]
    if mask == "block":
        sizes = {"model.mask_block": min(length // 2, flat["model.mask_block"] or length)}
    else:
        sinks = (sinks or SINKS) if mask == "sinks" else sinks
        window = length - (sinks or 0)
        require(
            window > 0,
            f"{sinks} sinks leave no window within the training length, {length}. "
            "Set model.window and a lower model.sinks.",
        )
        sizes = _windows(flat, window) | {"model.sinks": sinks}
    return {key: size for key, size in sizes.items() if size != flat[key]}


def _windows(flat: Flat, window: int) -> Flat:
    local, layers = flat["model.window"], flat["model.window_layers"]
    of_global = min(window, flat["model.global_window"] or window)
    if local is None or "G" not in WINDOW_PATTERNS.get(layers, layers)[: flat["model.layers"]]:
        return {"model.window": min(window, local or window)}
    return {"model.window": min(window, local), "model.global_window": of_global}
