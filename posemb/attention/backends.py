"""Chooses the backend of each layer's attention, and keeps a record of the choices."""

import contextlib
import importlib
from collections.abc import Callable, Iterator, Mapping

from posemb import console, mesh
from posemb.attention import device
from posemb.attention.case import PLATFORMS, Case
from posemb.attention.probe import Kernel, probe
from posemb.errors import require

FUSED = tuple(PLATFORMS)
AMPERE = (8, 0)  # the oldest cards that XLA compiles Triton or cuDNN's attention for
Route = tuple[str, Callable[[Case], bool]]


def _fusing(case: Case, shortest: int) -> bool:
    return case.span >= shortest and not case.few_queries


_SHORT: Route = ("dense", lambda case: case.span <= device.budget().dense_keys)
_LOOPS: tuple[Route, ...] = (
    ("tiles", lambda case: not case.few_queries),
    ("strips", lambda _: True),
)
# `auto` takes the first backend whose condition holds and that can run the case.
ROUTES: dict[str, tuple[Route, ...]] = {
    "cpu": (_SHORT, *_LOOPS),
    "gpu": (
        ("cudnn", lambda case: _fusing(case, 32) and case.plain),
        ("pallas", lambda case: _fusing(case, 32) and case.dtype == "bfloat16"),
        ("cudnn", lambda case: _fusing(case, 32)),
        _SHORT,
        *_LOOPS,
    ),
    "tpu": (
        ("splash", lambda case: _fusing(case, 128) and case.dtype == "bfloat16"),
        _SHORT,
        ("splash", lambda case: _fusing(case, 128) and case.plain),
        *_LOOPS,
    ),
}
_records: list[dict[str, str]] = []


def kernel(backend: str) -> Kernel:
    """Loads a kernel on first use, since Pallas takes a second to import."""
    return importlib.import_module(f"posemb.attention.kernels.{backend}").attend


def unsupported(backend: str) -> str | None:
    """Returns why this card or this JAX cannot run one of its platform's kernels at all."""
    if device.platform() not in PLATFORMS.get(backend, ()):
        return None
    if (capability := device.capability()) and capability < AMPERE:
        return "it needs compute capability {}.{}, and this card has {}.{}".format(
            *AMPERE, *capability
        )
    try:
        kernel(backend)
    except ImportError as error:
        return f"this version of JAX lacks what it needs ({error})"
    return None


def choose(case: Case, wanted: str = "auto") -> str:
    if wanted != "auto":
        reason = (
            unsupported(wanted) or case.refusal(wanted, device.platform()) or _probed(wanted, case)
        )
        require(
            not reason,
            f"The {wanted} backend cannot serve {case.kind} attention over {case.keys:,} tokens: "
            f"{reason}. Set model.attention_backend=auto, or name another.",
        )
    chosen, passed_over = _route(case) if wanted == "auto" else (wanted, {})
    for backend, reason in passed_over.items():
        console.note_once(f"Not using {backend} attention: {reason}.")
    for record in _records:
        record[case.kind] = chosen
    # cuDNN cannot be compiled without a GPU, so a dry run for a target uses the next backend.
    return _route(case, without="cudnn")[0] if chosen == "cudnn" and mesh.target() else chosen


def _route(case: Case, without: str | None = None) -> tuple[str, dict[str, str]]:
    """Returns the first backend that works, and why it falls back from each faster kernel."""
    faults, refusals = {}, {}
    for backend, suits in ROUTES[device.platform()]:
        if backend == without or not suits(case):
            continue
        if reason := unsupported(backend):
            faults[backend] = reason
        elif reason := case.refusal(backend, device.platform()):
            refusals[backend] = reason
        elif reason := _probed(backend, case):
            faults[backend] = reason
        else:
            break
    if backend in FUSED:  # another kernel suits the case better, which is no fallback
        return backend, faults
    return backend, faults | {name: reason for name, reason in refusals.items() if name in FUSED}


def _probed(backend: str, case: Case) -> str | None:
    if backend not in FUSED or device.interprets() or mesh.target():
        return None
    return probe(kernel(backend), case, case.forms(backend), device.precision(case.dtype))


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
