"""Flash attention for GPUs, with a bias by distance and forget gates, and their gradients."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from posemb.attention import device
from posemb.attention.backends import _ranges as ranges
from posemb.attention.backends import _triton as triton
from posemb.attention.backends._triton import LOG2_E, Blocks, Launch
from posemb.attention.masks import Visible
from posemb.attention.operands import Operands, Table, running_sum
from posemb.attention.softmax import sink_gradient, with_sink
from posemb.attention.spec import Backend
from posemb.position import Outputs

Arrays = dict[str, Array]
NARROWEST = 16  # the smallest dimension that Triton's matrix product takes
# On these cards a program may have 163 KiB of shared memory or more. On the others it has 99.
ROOMY_CARDS = ((8, 0), (9, 0), (10, 0), (10, 3))


class Schedule(NamedTuple):
    """The block sizes of each of the four programs. Those of `dtable` must be square."""

    forward: Blocks
    dq: Blocks
    dkv: Blocks
    dtable: Blocks

    @classmethod
    def of(cls, blocks: Blocks) -> "Schedule":
        return cls(blocks, blocks, blocks, Blocks(blocks.step, blocks.step, warps=4))


class Plan(NamedTuple):
    schedule: Schedule
    scale: float
    causal: bool
    precision: str | None
    interpret: bool

    def launch(self, blocks: Blocks) -> Launch:
        return Launch(blocks, *self[1:])


def default_schedule(x: Operands) -> Schedule:
    """Returns the largest blocks that fit a program's registers and shared memory, untuned."""
    width = _padded_width(max(x.q.shape[3], x.v.shape[3]))
    is_float32 = x.q.dtype == jnp.float32
    size = width * (4 if is_float32 else 1)  # float32 cannot use the tensor cores
    if (is_float32 or width > 64) and device.capability() not in (None, *ROOMY_CARDS):
        size = max(2 * size, 256)
    if size > 256:
        return Schedule.of(Blocks(16, 16, warps=4, stages=1))
    if size > 128:
        return Schedule.of(Blocks(64, 32, warps=8))
    if max(x.q.shape[1], x.k.shape[1]) <= 64:
        return Schedule.of(Blocks(64, 64, warps=4))
    schedule = Schedule.of(Blocks(128, 64, warps=8))
    card = device.capability()
    if x.log_gates is not None and card and card < (9, 0):  # it would spill a register
        return schedule._replace(dkv=Blocks(128, 32, warps=8))
    return schedule


def attend(x: Operands, schedule: Schedule | None = None) -> Outputs:
    how = x.scale, x.mask.causal, device.precision(x.q.dtype), device.interprets()
    return _padded(Plan(schedule or default_schedule(x), *how), x)


def _padded_width(width: int) -> int:
    return max(pl.next_power_of_2(width), NARROWEST)


@functools.partial(jax.jit, static_argnums=0)  # so that a model's layers share one trace
def _padded(plan: Plan, x: Operands) -> Outputs:
    """Pads to whole tiles and to widths that are powers of two, as the programs check no bounds."""
    tile = max(max(blocks.own, blocks.step) for blocks in plan.schedule)

    def pad(array: Array, value: int = 0) -> Array:
        more = [0, -array.shape[1] % tile, 0, _padded_width(array.shape[-1]) - array.shape[-1]]
        return jnp.pad(array, [(0, n) for n in more[: array.ndim]], constant_values=value)

    arrays = {"q": pad(x.q), "k": pad(x.k), "v": pad(x.v)}
    if x.table is not None:
        ends = -x.k.shape[1] % tile, -x.q.shape[1] % tile
        arrays["table"] = jnp.pad(x.table * LOG2_E, ((0, 0), ends))
    if x.log_gates is not None:
        arrays["coarse"], arrays["fine"] = (a.mT for a in running_sum(pad(x.log_gates * LOG2_E)))
    sink = x.softmax.sink
    if sink is not None:
        sink = pad(jnp.broadcast_to(sink, x.q.shape[:3]))[..., None]
        if "fine" in arrays:  # the programs leave out the query's remainder, so the sink must too
            sink -= jax.lax.stop_gradient(_natural(arrays["fine"]))
    first, last, _ = x.kept or jax.tree.map(lambda edge: edge[:, None], x.visible)
    visible = Visible(pad(first.mT).mT, pad(last.mT, -1).mT)  # [batch or 1, heads or 1, queries]
    return _attend(plan, arrays, sink, visible)[:, : x.q.shape[1], :, : x.v.shape[3]]


def _natural(logs: Float[Array, "batch heads queries"]) -> Float[Array, "batch queries heads 1"]:
    """Converts logarithms from base 2 to base e, and restores the usual order of axes."""
    return logs.mT[..., None] / LOG2_E


def _call(
    program: Callable[[Launch, Any, Any], None],
    how: Launch,
    arrays: Arrays,
    visible: Visible,
    tile_ranges: ranges.Ranges,
    **results: Any,
) -> Arrays:
    """Launches one program for each range, head and row. `results` give the outputs' shapes."""
    batch, queries, heads, _ = arrays["q"].shape
    own, step, *_ = how.blocks
    assert queries % max(own, step) == arrays["k"].shape[1] % max(own, step) == 0
    intervals = {"first": visible.first, "last": visible.last, "ranges": tile_ranges}
    inputs = arrays | intervals

    def spec(name: str, x: Array) -> pl.BlockSpec:
        if name == "table":
            return pl.BlockSpec((None, x.shape[1]), lambda n, h, b: (h, 0))
        if name in intervals:  # rows may share them, and so may heads
            block, rest = (None, None, *x.shape[2:]), (0,) * (x.ndim - 2)
            return pl.BlockSpec(block, lambda n, h, b: (b % x.shape[0], h % x.shape[1], *rest))
        if x.ndim == 3:
            return pl.BlockSpec((None, None, x.shape[2]), lambda n, h, b: (b, h, 0))
        block, sharing = (None, x.shape[1], None, x.shape[3]), heads // x.shape[2]
        return pl.BlockSpec(block, lambda n, h, b: (b, 0, h // sharing, 0))

    def with_names(*refs: Any) -> None:
        given, made = refs[: len(inputs)], refs[len(inputs) :]
        program(how, dict(zip(inputs, given, strict=True)), dict(zip(results, made, strict=True)))

    outputs = pl.pallas_call(
        with_names,
        [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results.values()],
        grid=(tile_ranges.shape[2], heads, batch),
        in_specs=[spec(*item) for item in inputs.items()],
        out_specs=[spec(*item) for item in results.items()],
        compiler_params=triton.compiler_params(how.blocks),
        interpret=how.interpret,
        name=program.__name__,
    )(*inputs.values())
    return dict(zip(results, outputs, strict=True))


def _attend_and_save(
    plan: Plan, arrays: Arrays, sink: Array | None, visible: Visible
) -> tuple[Array, Any]:
    (batch, length, heads, _), v = arrays["q"].shape, arrays["v"]
    blocks = plan.schedule.forward
    results = _call(
        triton.flash_forward,
        plan.launch(blocks),
        arrays,
        visible,
        ranges.by_query_tile(visible, blocks.own, blocks.step),
        out=jax.ShapeDtypeStruct((batch, length, heads, v.shape[3]), v.dtype),
        log_total=jax.ShapeDtypeStruct((batch, heads, length), jnp.float32),
    )
    out, log_total = results["out"], results["log_total"]
    if sink is not None:
        out, log_total = with_sink(out, _natural(log_total), sink)
        log_total = log_total[..., 0].mT * LOG2_E
    return out, (arrays, sink, visible, out, log_total)


def _gradients(plan: Plan, saved: Any, d_out: Array) -> tuple[Arrays, Array | None, None]:
    inputs, sink, visible, out, log_total = saved
    expected = (out.astype(jnp.float32) * d_out).sum(-1).mT
    arrays = inputs | {"d_out": d_out, "log_total": log_total, "expected": expected}
    (_, _, heads, _), (batch, keys, key_heads, _) = inputs["q"].shape, inputs["k"].shape
    sums = {"sums": log_total} if "fine" in inputs else {}

    blocks = plan.schedule.dq
    visits = ranges.by_query_tile(visible, blocks.own, blocks.step)
    rows = _call(
        triton.flash_dq, plan.launch(blocks), arrays, visible, visits, dq=inputs["q"], **sums
    )
    gradients = {"q": rows["dq"]}

    blocks = plan.schedule.dkv
    visits = ranges.by_key_tile(visible, blocks.step, blocks.own, keys)
    by_query_head = {
        f"d{name}": jax.ShapeDtypeStruct((batch, keys, heads, inputs[name].shape[3]), out.dtype)
        for name in "kv"
    }
    columns = _call(
        triton.flash_dkv, plan.launch(blocks), arrays, visible, visits, **by_query_head, **sums
    )
    for name in "kv":
        gradients[name] = (
            columns[f"d{name}"].reshape(batch, keys, key_heads, heads // key_heads, -1).sum(3)
        )

    if sums:
        # Without a sink, the row sums only cancel `out`'s rounding error in the column sums.
        gradients["fine"] = (rows["sums"] - columns["sums"]) / LOG2_E
        gradients["coarse"] = jnp.zeros_like(log_total)
    if "table" in inputs:  # for a fixed bias nothing reads this, so it is never run
        gradients["table"] = (
            _table_gradient(plan.launch(plan.schedule.dtable), arrays, visible) / LOG2_E
        )
    d_sink = None if sink is None else sink_gradient(out, _natural(log_total), sink, d_out)
    return gradients, d_sink, None


def _table_gradient(how: Launch, arrays: Arrays, visible: Visible) -> Table:
    (batch, queries, heads, _), size = arrays["q"].shape, how.blocks.own
    diagonals = jnp.arange(triton.first_diagonal(how, arrays["k"].shape[1]), queries // size)
    like = jax.ShapeDtypeStruct((batch, len(diagonals) * size, heads, size), jnp.float32)
    visits = ranges.by_diagonal(visible, size, diagonals)
    tiles = _call(triton.flash_dtable, how, arrays, visible, visits, tiles=like)["tiles"]
    summed = _by_distance(tiles.sum(0))
    return jnp.pad(summed, ((0, 0), (arrays["table"].shape[1] - summed.shape[1], 0)))


def _by_distance(tiles: Float[Array, "rows heads size"]) -> Table:
    """Sums by distance. Entry [r, c] has distance r - c, so column c is shifted by c first."""
    _, heads, size = tiles.shape
    columns = jnp.pad(tiles.transpose(1, 2, 0)[:, ::-1], ((0, 0), (0, 0), (0, size)))
    return columns.reshape(heads, -1)[:, :-size].reshape(heads, size, -1).sum(1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(plan: Plan, arrays: Arrays, sink: Array | None, visible: Visible) -> Array:
    return _attend_and_save(plan, arrays, sink, visible)[0]


_attend.defvjp(_attend_and_save, _gradients)


BACKEND = Backend(
    platforms={"gpu", "cpu"},
    features={
        "causal_window",
        "two_sided_window",
        "blocks",
        "prefix",
        "packing",
        "cross",
        "learned_sinks",
    },
    kernel=attend,
    forms={"bias", "score_as_gates"},
    oldest_card=(8, 0),
)
