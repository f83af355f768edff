"""Sizes the masks that `eval.mask` names from the training length."""

from posemb.config.schema import Model
from posemb.errors import require
from posemb.models.config import WINDOW_PATTERNS

SINKS = 4  # as in StreamingLLM


def masked(model: Model, mask: str, length: int) -> Model:
    """Returns the model in which no query of any layer sees more than `length` keys.

    A mask of the model's own is kept where it is narrower.
    """
    if mask == "block":
        require(length > 1, "eval.mask=block needs a training length of 2 or more.")
        return model.replace(mask_block=min(length // 2, model.mask_block or length))
    sinks = (model.sinks or SINKS) if mask == "sinks" else model.sinks
    window = length - (sinks or 0)
    require(
        window > 0,
        f"{sinks} sinks leave no window within the training length, {length}. "
        "Set model.window and a lower model.sinks.",
    )
    sizes = {"sinks": sinks, "window": min(window, model.window or window)}
    if "G" in model.letters(WINDOW_PATTERNS.get(model.window_layers, model.window_layers)):
        sizes["global_window"] = min(window, model.global_window or window)
    return model.replace(**sizes)
