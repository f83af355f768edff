"""Chooses the backend of each layer's attention. Each public file here declares one `BACKEND`."""

import contextlib
import importlib
from collections.abc import Callable, Iterator, Mapping

from posemb.attention import device
from posemb.attention.probe import probe
from posemb.attention.spec import Backend, Spec
from posemb.errors import require
from posemb.system import console, mesh

Route = tuple[str, Callable[[Spec], bool]]


def _fusing(spec: Spec, shortest: int) -> bool:
    return spec.span >= shortest and not spec.few_queries


_SHORT: Route = ("dense", lambda spec: spec.span <= device.budget().dense_keys)
_LOOPS: tuple[Route, ...] = (
    ("tiles", lambda spec: not spec.few_queries),
    ("strips", lambda _: True),
)
# `auto` takes the first backend whose condition holds and that can run the layer.
ROUTES: dict[str, tuple[Route, ...]] = {
    "cpu": (_SHORT, *_LOOPS),
    "gpu": (
        ("cudnn", lambda spec: _fusing(spec, 32) and spec.plain),
        ("pallas", lambda spec: _fusing(spec, 32) and spec.dtype == "bfloat16"),
        ("cudnn", lambda spec: _fusing(spec, 32)),
        _SHORT,
        *_LOOPS,
    ),
    "tpu": (
        ("splash", lambda spec: _fusing(spec, 128) and spec.dtype == "bfloat16"),
        _SHORT,
        ("splash", lambda spec: _fusing(spec, 128) and spec.plain),
        *_LOOPS,
    ),
}
# The accelerators' own kernels. Each is tested on the device before its first use.
FUSED = tuple(
    sorted({name for routes in ROUTES.values() for name, _ in routes} - {*dict(ROUTES["cpu"])})
)
_records: list[dict[str, str]] = []


def named(name: str) -> Backend:
    """Loads a backend on first use, since Pallas takes a second to import."""
    return importlib.import_module(f"{__name__}.{name}").BACKEND


def unsupported(name: str) -> str | None:
    """Returns why this card or this JAX cannot run a backend at all."""
    try:
        oldest = named(name).oldest_card
    except ImportError as error:
        return f"this version of JAX lacks what it needs ({error})"
    if (card := device.capability()) and card < oldest:
        return "it needs compute capability {}.{}, and this card has {}.{}".format(*oldest, *card)
    return None


def refusal(name: str, spec: Spec) -> str | None:
    return unsupported(name) or named(name).refusal(spec, device.platform())


def choose(spec: Spec, wanted: str = "auto") -> str:
    if wanted != "auto":
        reason = refusal(wanted, spec) or _probed(wanted, spec)
        require(
            not reason,
            f"The {wanted} backend cannot serve {spec.kind} attention over {spec.keys:,} tokens: "
            f"{reason}. Set model.attention_backend=auto, or name another.",
        )
    chosen, passed_over = route(spec) if wanted == "auto" else (wanted, {})
    for name, reason in passed_over.items():
        console.note_once(f"Not using {name} attention: {reason}.")
    for record in _records:
        record[spec.kind] = chosen
    # cuDNN cannot be compiled without a GPU, so a dry run for a target uses the next backend.
    return route(spec, without="cudnn")[0] if chosen == "cudnn" and mesh.target() else chosen


def route(spec: Spec, without: str | None = None) -> tuple[str, dict[str, str]]:
    """Returns the first backend that works, and why it falls back from each faster kernel."""
    faults, refusals = {}, {}
    for name, suits in ROUTES[device.platform()]:
        if name == without or not suits(spec):
            continue
        if reason := unsupported(name):
            faults[name] = reason
        elif reason := refusal(name, spec):
            refusals[name] = reason
        elif reason := _probed(name, spec):
            faults[name] = reason
        else:
            break
    if name in FUSED:  # another kernel suits the layer better, which is no fallback
        return name, faults
    return name, faults | {other: why for other, why in refusals.items() if other in FUSED}


def _probed(name: str, spec: Spec) -> str | None:
    if name not in FUSED or device.interprets() or mesh.target():
        return None
    backend = named(name)
    assert backend.kernel is not None
    return probe(backend.kernel, spec, backend.forms_for(spec), device.precision(spec.dtype))


@contextlib.contextmanager
def recording() -> Iterator[dict[str, str]]:
    """Yields a dict that records the backend of each kind of layer traced inside the block."""
    _records.append({})
    try:
        yield _records[-1]
    finally:
        _records.pop()


def in_words(used: Mapping[str, str]) -> str:
    return ", ".join(f"{kind} on {backend}" for kind, backend in used.items())
