"""The reference of methods, with a picture of each, from their code and docstrings."""

import dataclasses
import typing

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

import posemb
from posemb.attention.dispatch import can_tile, self_attention
from posemb.attention.layout import lay_out
from posemb.attention.masks import Mask
from posemb.config.catalogue import GROUPS, ROPE, WRAPPER, catalogue
from posemb.config.method_options import (
    checked_options,
    construct,
    declared_options,
    find_method,
    wraps,
)
from posemb.models.parameters import parameters, rebuilder

DIMS = posemb.Dims(128, 4, 4, 32, layers=4, causal=True, train_length=64, scale=32**-0.5)
LENGTH, LOWEST = 4 * DIMS.train_length, -20
COLOURS = ("#332288", "#44AA99", "#CC6677", "#999933")

INTRODUCTION = f"""# Methods

Choose one with `model.position_embedding_type`, and set its options as
`model.position_options.NAME`. [Choosing and combining methods](../explanations/methods.md) explains
wrappers, and the traps in a comparison.

In the formulas, query i attends to key j. H is the number of heads, and d is the width of a head
unless a formula defines it. An option that defaults to `None` is worked out as the text says.

Each picture shows how much weight the last of {LENGTH} tokens gives to a key at each distance, as a
logarithm and relative to its largest weight. All tokens have the same query and key, so content
plays no part. There is a line for each of {DIMS.heads} heads, or one line if they are alike. The
dotted line is the training length, {DIMS.train_length}. The parameters are untrained, so a picture
shows what form a method can take, and not what it learns.
"""


@dataclasses.dataclass(frozen=True)
class Scene:
    """How a picture departs from the defaults, where those would show nothing."""

    note: str = ""
    options: dict = dataclasses.field(default_factory=dict)
    noise: float = 0.0  # added to the parameters
    key_size: float = 1.0  # of each channel of k
    mask: Mask = dataclasses.field(default_factory=lambda: Mask(True))
    layer: int = 0
    training: bool = False
    hidden: float = np.nan  # drawn in place of a weight of 0


RANDOM = "random parameters"
REQUIRED = {"longrope": {"long_factor": tuple(np.linspace(1, 4, 16))}}
SCENES = {
    "relative": Scene(RANDOM, noise=0.2),
    "shaw": Scene(RANDOM, {"value_term": False}, noise=1.0),
    "deberta": Scene(RANDOM, {"share_att_key": False}, noise=0.1),
    "transformer_xl": Scene(RANDOM, noise=0.1),
    "fire": Scene(RANDOM, noise=0.3),
    "dape": Scene(RANDOM, noise=0.2),
    "cope": Scene(f"{RANDOM}, gates near 1/3", noise=0.1, key_size=-0.12),
    "fox": Scene("initial_offset=3, random gates", {"initial_offset": 3}, noise=0.05),
    "stick_breaking": Scene("every logit -3.4", key_size=-0.6),
    "path": Scene("random reflections", noise=0.1),
    "selective_rope": Scene(RANDOM, noise=0.5),
    "length_temperature": Scene("inner=rope", {"inner": "rope"}),
    "hard_alibi": Scene("two heads see only 1 and 2 tokens", hidden=1e-30),
    "tra": Scene("every key survives"),
    "asentmax": Scene("two heads give distant keys exactly 0", hidden=1e-30),
    "pope": Scene("initial_phase=uniform", {"initial_phase": "uniform"}),
    "streaming": Scene("window 48, sinks 16", mask=Mask(True, window=48, sinks=16)),
    "longrope": Scene("long_factor from 1 to 4", REQUIRED["longrope"]),
    "p_rope": Scene("proportion=0.25", {"proportion": 0.25}),
    "interleave": Scene("the fourth layer", layer=3),
    "pose": Scene("one training step", training=True),
    "scalable_softmax": Scene("initial_scale=0.3", {"initial_scale": 0.3}),
}


def built(name, options):
    cls = find_method(name).factory
    return construct(cls, DIMS, nnx.Rngs(0), checked_options(name, cls, options))


def log_weights(method, scene):
    """[heads, distance]. One-hot values make attention return its weights."""
    length = DIMS.train_length if scene.training else min(LENGTH, method.max_length or LENGTH)

    @jax.jit
    def weights():
        key = jax.random.key(0)
        layout = lay_out(method, scene.mask, (1, length), key=key if scene.training else None)
        states = jnp.ones((1, length, DIMS.width))
        if "embed" in method.hooks(0):
            states = method.embed(0 * states, layout.at)
            states *= jax.lax.rsqrt((states**2).mean(-1, keepdims=True))
        q = states.reshape(1, length, DIMS.heads, -1)
        v = jnp.tile(jnp.eye(length)[None, :, None], (1, 1, DIMS.heads, 1))
        x, layout = jax.random.normal(key, states.shape), layout.for_layer(scene.layer)
        return self_attention(method, q, scene.key_size * q, v, x, layout, last=1)[0, 0, :, ::-1]

    found = np.asarray(weights())
    return np.log(np.where(found > 0, found / found.max(-1, keepdims=True), scene.hidden))


def draw(entry, path):
    name, random = entry["name"], np.random.default_rng(0)
    scene = SCENES.get(name, Scene())
    method = built(name, scene.options)
    values = jax.tree.map(
        lambda x: x + scene.noise * random.normal(size=x.shape), parameters(method)
    )
    method = rebuilder(method)(values)
    method.constrain()
    figure = Figure(figsize=(5.6, 2.2), dpi=100, layout="constrained")
    axes, notes = figure.add_subplot(), [scene.note]
    if entry["group"] in (ROPE, WRAPPER) and name != "rope":
        plain = method.inner if entry["group"] == WRAPPER else built("rope", {})
        axes.plot(log_weights(plain, scene).T, color="#BBBBBB", linewidth=1)
        notes.append(f"grey: {(entry['options'] | scene.options).get('inner', 'rope')}")
    curves = log_weights(method, scene)
    for curve, colour in reversed(list(zip(curves, COLOURS, strict=True))):
        axes.plot(curve, color=colour, linewidth=1)
    axes.axvline(DIMS.train_length, color="grey", linestyle=":")
    bottom = min(max(axes.get_ylim()[0], LOWEST), -1)
    axes.set(xlim=(0, LENGTH), ylim=(bottom, -0.05 * bottom), xlabel="distance", ylabel="ln weight")
    axes.set_title(name, loc="left", fontsize=10)
    axes.set_title("; ".join(filter(None, notes)), loc="right", fontsize=9, color="#555555")
    axes.spines[["top", "right"]].set_visible(False)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    image = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
    image.quantize(64, Image.Quantize.MAXCOVERAGE).save(path, optimize=True)


def usable(name):
    method = nnx.eval_shape(lambda: built(name, REQUIRED.get(name, {})))
    places = "decoders, encoders and prefix LMs" if method.bidirectional else "causal decoders"
    facts = [
        places,
        "runs in tiles" if can_tile(method, 0, Mask(causal=True)) else "runs in strips",
    ]
    facts.append("has parameters" if parameters(method) else "no parameters")
    if method.max_length:
        facts.append(f"defined up to {method.max_length // DIMS.train_length}x the training length")
    if method.length_dependent:
        facts.append("depends on the document's length")
    return "; ".join(facts)


def option(name, parameter):
    literal = typing.get_origin(parameter.annotation) is typing.Literal
    others = [v for v in typing.get_args(parameter.annotation) if v != parameter.default]
    choices = f" (or {', '.join(f'`{v}`' for v in others)})" if literal else ""
    return f"`{name}={parameter.default}`{choices}"


def section(entry):
    name = entry["name"]
    cls = find_method(name).factory
    options = [option(*item) for item in declared_options(cls).items()]
    options += ["`inner_options.*`"] * wraps(cls)
    return f"""
### {name}

{entry["summary"]}

{entry["details"]}

- **Paper:** {entry["paper"]}
- **Options:** {", ".join(options) or "none"}
- **Usable in:** {usable(name)}
- **Checked against:** {entry["checked_against"]}
- **Code:** `posemb/methods/{name}.py`

![The effect of {name} against distance](methods/{name}.png)
"""


def page():
    entries = catalogue()
    groups = {group: [e for e in entries if e["group"] == group] for group in GROUPS}
    text = INTRODUCTION + "\n| kind | methods |\n|---|---|\n"
    for group, members in groups.items():
        links = (f"[`{entry['name']}`](#{entry['name']})" for entry in members)
        text += f"| {group} | {', '.join(links)} |\n"
    for group, members in groups.items():
        text += f"\n## {group}\n" + "".join(map(section, members))
    return text
