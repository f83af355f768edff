"""Tells when another method would drop the RoPE scaling that a model was trained with.

Every extension starts from plain RoPE. On scaled weights its numbers would look like an
extension's, and be those of a broken model.
"""

import jax.numpy as jnp
import numpy as np
from flax import nnx

from posemb.config.method_options import checked_options, construct, find_method
from posemb.config.resolve import Experiment
from posemb.config.schema import Settings
from posemb.errors import UsageError
from posemb.methods._rotary import Rotary
from posemb.methods._wrapper import innermost
from posemb.methods.rope import RoPE
from posemb.position import At


def require_scaling_kept(trained: Settings, experiment: Experiment) -> None:
    if dropped := dropped_scaling(trained, experiment):
        raise UsageError(
            f"{dropped} Keep that method and give it a fixed factor, wrap it in logn, set "
            "eval.mask, or fine-tune under the new method with train.init_from. If a checkpoint "
            "was not trained with its scaling, delete that from config.json in a local copy."
        )


def dropped_scaling(trained: Settings, experiment: Experiment) -> str | None:
    """Describes the scaling that is lost. Retuning it or choosing plain RoPE does not count."""
    for stack, choice in trained.model.choices.items():
        # Only a built-in method can be made again without running a run's stored code.
        if ":" in choice.spec or choice == experiment.settings.model.choice(stack):
            continue
        new, cls = innermost(experiment.build_position(stack)), find_method(choice.spec).factory
        options = checked_options(choice.spec, cls, choice.options)
        old = innermost(construct(cls, new.dims, nnx.Rngs(0), options))
        if not (isinstance(old, Rotary) and isinstance(new, Rotary)):
            continue
        before, after = (_scaling(method, trained.train.length) for method in (old, new))
        kept = np.allclose(before, 1) or np.array_equal(before, after)
        retuned = isinstance(new, type(old)) and new.length_dependent <= old.length_dependent
        removed = type(new) is RoPE and not new.length_dependent and np.allclose(after, 1)
        if not (kept or retuned or removed):
            return (
                f"This model was trained with RoPE scaled by {_name(old)}. {_name(new)}, as asked "
                "for, starts from plain RoPE and so changes it even within its training length."
            )
    return None


def _name(method: Rotary) -> str:
    factor = getattr(method, "factor", None)
    follows = isinstance(method, RoPE) and method.length_dependent
    name = "linear interpolation" if type(method) is RoPE else type(method).__name__
    return name + (f" (factor {'auto' if follows else factor})" if factor else "")


def _scaling(method: Rotary, length: int) -> np.ndarray:
    """Each pair's frequency relative to plain RoPE's at this length, followed by the amplitude."""
    zero = jnp.zeros((1, 1), jnp.int32)
    at = At(zero, zero, zero + 1, zero + length, zero + 1)
    shares = np.ravel(method.frequencies(at)) / np.asarray(method.unscaled)
    return np.append(shares, method.amplitude(at)).round(5)
