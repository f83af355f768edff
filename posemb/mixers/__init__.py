"""The interface of layers that take attention's place. Each public module has one built-in."""

from flax import nnx

from posemb.plugins import Kind, subclass_of
from posemb.position import At, Dims, Hidden, State


class Mixer(nnx.Module):
    """The base class of a layer that mixes tokens in place of attention, such as a recurrence.

    A subclass is built as `Mixer(dims, rngs, **options)`, once for each `M` of
    `model.mixer_layers`. The block around it keeps its norms, its residual sum and its feed-forward
    layer.

    - The constructor's keywords after `dims` and `rngs` are the mixer's options, and are checked
      against their annotations. Raise `posemb.UsageError` for a bad one.
    - Only `nnx.Param` values are trained and saved. Those with two or more axes count as matrices,
      and so get weight decay, unless they are named `bias`.
    - `posemb.shift`, `posemb.cumsum`, `posemb.convolve` and `posemb.recurrence` restart at each
      document and carry a state, so a mixer that is built from them keeps the rules below.

    Args:
        dims: The sizes of the stack, which are kept as `self.dims`.
        rngs: The random streams for initialising parameters.
    """

    def __init__(self, dims: Dims, rngs: nnx.Rngs) -> None:
        self.dims = dims

    def __call__(self, x: Hidden, at: At, state: State) -> tuple[Hidden, State]:
        """Computes the layer's output. No token may depend on later ones or on another document.

        Args:
            x: The normalised input, as `[batch, tokens, width]`, in the model's dtype.
            at: Where the tokens are. A document starts wherever `at.index` is 0.
            state: `None` at first. While decoding, the state that the previous call returned.

        Returns:
            The output, in the shape of `x`, and the state after the last token. That is any pytree
            whose shapes do not depend on the number of tokens.
        """
        raise NotImplementedError(f"{type(self).__name__} needs __call__(self, x, at, state)")

    def flops_per_token(self) -> int:
        """Returns the FLOPs of a token's forward pass, apart from its products with matrices.

        posemb adds two for each entry of a parameter that has two or more axes.
        """
        return 0


MIXERS = Kind("mixer", __name__, subclass_of(Mixer), "subclass of posemb.Mixer")
