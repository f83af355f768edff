"""The checks that `posemb bench --check` runs. Each returns rows of results, or raises."""

import contextlib
import dataclasses
import functools
import io
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from posemb.attention import backends, device
from posemb.attention.masks import Mask
from posemb.attention.probe import TOLERANCE, relative_error
from posemb.benchmark.attention import Layer
from posemb.benchmark.timing import median_seconds
from posemb.experiment.train import train
from posemb.runs.metrics import Metrics
from posemb.runs.provenance import Provenance, environment
from posemb.runs.results import Row
from posemb.system import hosts, mesh
from posemb.system.storage import locate

FLOAT32_TOLERANCE = 1e-4
LONGEST_TIMED_DENSE = 2048
BOTH_WAYS = Mask(causal=False)
LAYERS = (
    Layer("rope", 512),
    Layer("rope", 333, Mask(True, 100), kv_heads=2, packed=True),
    Layer("nope", 512, Mask(True, 300), kv_heads=1),
    Layer("alibi", 512, kv_heads=2),
    Layer("kerple", 384, BOTH_WAYS, width=128),
    Layer("relative", 300, Mask(False, block=48), packed=True),
    Layer("sandwich", 260, width=80),
    Layer("fox", 333, kv_heads=2, packed=True),
    Layer("fire", 256),
    Layer("rope", 200, BOTH_WAYS, packed=True, source_length=333),
    Layer("kerple", 200, dtype="float32"),
)
# These are skipped on a CPU, where kernels are interpreted and would be too slow.
LONG_LAYERS = tuple(Layer(name, 8192, rows=1, heads=2, kv_heads=2) for name in ("kerple", "fox"))
ARCHITECTURES = {"decoder": "kerple", "encoder": "rope", "encoder_decoder": "relative"}


class Check(NamedTuple):
    part: str
    name: str
    run: Callable[[], list[Row]]


def listed(methods: Sequence[str], lengths: Sequence[int], repeats: int) -> tuple[Row, list[Check]]:
    """Returns a description of the machine, and the checks to run on it."""
    hosts.check()
    on_cpu = device.platform() == "cpu"
    checks = [
        # The layer is copied so that its cached arrays are not sent between processes.
        Check(
            "attention",
            f"{backend}: {layer.describe()}",
            functools.partial(agreement, dataclasses.replace(layer), backend),
        )
        for layer in (LAYERS if on_cpu else (*LAYERS, *LONG_LAYERS))
        for backend in (*backends.FUSED, "tiles" if layer.serves("tiles") else "strips")
        if layer.serves(backend)
    ]
    checks += [Check("training", a, functools.partial(training, a)) for a in ARCHITECTURES]
    checks += [
        Check("timing", f"{n} tokens", functools.partial(timing, methods, n, repeats))
        for n in lengths
    ]
    return environment() | {"summary": mesh.describe(), "unsupported": _unsupported()}, checks


def _unsupported() -> dict[str, str]:
    """The kernels that `auto` never takes on this machine, each with the reason."""
    return {name: reason for name in backends.FUSED if (reason := backends.unsupported(name))}


@functools.cache
def _dense(layer: Layer) -> dict[str, Any]:
    inputs = jax.tree.map(lambda x: x.astype(jnp.float32), layer.inputs)
    return jax.device_get(device.jit(functools.partial(layer.both_passes, "dense"))(inputs))


def agreement(layer: Layer, backend: Any) -> list[Row]:
    """Compares a backend with dense float32 attention, in values and gradients."""
    call, expected = layer.call(backend, backward=True), _dense(layer)
    first, again = call(), call()
    errors = {n: relative_error(first[n], x) for n, x in expected.items() if jax.tree.leaves(x)}
    exact = layer.dtype == "float32" and (backend != "splash" or device.interprets())
    limit, worst = FLOAT32_TOLERANCE if exact else TOLERANCE, max(errors.values())
    repeats = relative_error(again, first) == 0
    faults = [f"{name} is off by {e:.1e}" for name, e in errors.items() if not e <= limit]
    if backend == "pallas" and not repeats:
        faults.append("two calls differ")
    return [_outcome(faults, f"worst error {worst:.0e}") | {"errors": errors, "repeats": repeats}]


def training(architecture: str) -> list[Row]:
    """Trains and evaluates one architecture briefly, on all devices."""
    config = {
        "model.architecture": architecture,
        "model.position_embedding_type": ARCHITECTURES[architecture],
        "model.layers": 1,
        "model.heads": 2,
        "model.dtype": "float32" if device.platform() == "cpu" else "bfloat16",
        "train.length": 256,
        "train.batch_size": 4 * jax.device_count(),
        "train.steps": 20,
        "train.log_every": 5,
        "train.validation_targets": 256,
        "eval.lengths": 512,
        "eval.targets": 256,
        "wandb.mode": "disabled",
    }
    if architecture == "decoder":
        config |= {"eval.controls": False, "eval.position_windows": 0}
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()) as said:
        results = train(config, folder)
        first, *_, last = (line["loss"] for line in Metrics(locate(folder)).read())
        used = Provenance.read(locate(folder)).launches[0]["attention"]
    faults = [f"{row['protocol']} is {row['status']}" for row in results if row["status"] != "ok"]
    if not last < first:
        faults.append("the loss did not fall")
    if device.platform() == "gpu" and not _unsupported():
        faults += [
            f"{kind} fell back to {name}"
            for kind, name in used.items()
            if name not in backends.FUSED
        ]
    words = f"loss {first:.2f} to {last:.2f}; {backends.in_words(used)}"
    return [_outcome(faults, words) | {"attention": used, "log": said.getvalue()}]


def timing(methods: Sequence[str], length: int, repeats: int) -> list[Row]:
    """Times each method on the backends that can run it. Strips are timed only if none can."""
    on_cpu = device.platform() == "cpu"
    heads, tokens, dtype = (1, 2048, "float32") if on_cpu else (12, 32768, "bfloat16")
    sizes = {"rows": max(tokens // length, 1), "heads": heads, "kv_heads": heads}
    names = ["tiles"] if on_cpu else [*backends.FUSED, "tiles"]
    if length <= LONGEST_TIMED_DENSE:
        names.append("dense")
    rows, lowered, inputs = {}, {}, {}
    for layer in (Layer(name, length, dtype=dtype, **sizes) for name in methods):  # type: ignore[arg-type]
        inputs[layer.name] = layer.inputs
        for backend in [*filter(layer.serves, names)] or ["strips"]:
            row = {"method": layer.name, "backend": backend, "length": length, "dtype": dtype}
            rows[layer.name, backend] = row | sizes | {"name": f"{backend}: {layer.describe()}"}
            for backward in (False, True):
                with _noting_failure(rows[layer.name, backend]):
                    lowered[layer.name, backend, backward] = layer.lowered(backend, backward)  # type: ignore[arg-type]
    calls = {}
    with ThreadPoolExecutor() as pool:
        for side, compiling in {s: pool.submit(x.compile) for s, x in lowered.items()}.items():
            with _noting_failure(rows[side[:2]]):
                call = functools.partial(compiling.result(), inputs[side[0]])
                jax.block_until_ready(call())
                calls[side] = call
    seconds = median_seconds(calls, repeats)
    for (method, backend), row in rows.items():
        if "status" not in row:
            forward, both = (
                1000 * seconds[method, backend, backward] for backward in (False, True)
            )
            row |= _outcome([], f"{forward:,.2f} ms forward, {both:,.2f} ms with the backward pass")
            row |= {"forward_ms": forward, "both_passes_ms": both}
    return list(rows.values())


def failure(error: BaseException) -> Row:
    return _outcome([f"{type(error).__name__}: {error}"], "")


@contextlib.contextmanager
def _noting_failure(row: Row) -> Any:
    try:
        yield
    except Exception as error:
        row |= failure(error)


def _outcome(faults: list[str], otherwise: str) -> Row:
    return {"status": "failed" if faults else "ok", "detail": "; ".join(faults) or otherwise}
