"""The training loop. It waits for the device only to log, validate or save."""

import dataclasses
import math
import operator
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

import jax
import jax.numpy as jnp

from posemb.config.schema import Train
from posemb.errors import DivergedError, Stopped
from posemb.models.parameters import Parameters
from posemb.runs.checkpoints import Checkpoint, Saver
from posemb.runs.metrics import Metrics
from posemb.system import console, hosts
from posemb.training.parallel import OnMesh
from posemb.training.prefetch import Prefetcher
from posemb.training.step import State, Stats

SIGNALS = (signal.SIGINT, signal.SIGTERM)
REFRESH_SECONDS = 2  # slow steps are read back sooner than log_every, to keep the bar moving


class StopRequest:
    def __init__(self) -> None:
        self.number = 0  # the signal's number, once one has come
        self._before: dict[int, Any] = {}

    def __enter__(self) -> "StopRequest":
        if threading.current_thread() is threading.main_thread():
            self._before = {number: signal.signal(number, self._handle) for number in SIGNALS}
        return self

    def __exit__(self, *details: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        # A scheduler and a parent process may both pass on the same SIGTERM.
        if self.number == number == signal.SIGINT:
            raise Stopped(number)
        self.number = number


@dataclasses.dataclass
class Unlogged:
    """Sums since the last logged step. Checkpoints keep them, so resuming logs the same values."""

    nats: float = 0.0  # the summed loss, under the name that checkpoints store
    targets: int = 0
    steps: int = 0
    seconds: float = 0.0
    aux: dict[str, float] = dataclasses.field(default_factory=dict)


@jax.jit
def _is_finite(tree: Any) -> jax.Array:
    return jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves(tree)]).all()


@dataclasses.dataclass(frozen=True)
class Loop:
    title: str
    train: Train
    tokens_per_step: int  # inputs, padding included
    stepper: OnMesh
    feed: Prefetcher
    validate: Callable[[Parameters], dict[str, float | None]]  # None if there is no finite loss
    verify_lock: Callable[[], None]
    saver: Saver
    metrics: Metrics
    log_step: Callable[[dict[str, Any]], None]

    def run(self, state: State, unlogged: Unlogged) -> State:
        train, first = self.train, int(state.step)
        self.metrics.rewind(first)
        pending: list[tuple[int, Stats]] = []  # still on the device
        began, alone = time.perf_counter(), hosts.count() == 1
        periods = (train.log_every, train.validate_every, train.checkpoint_every)
        groups = self.feed.ahead(first, train.steps, (*periods, *self.saver.milestones))
        with StopRequest() as stop, console.Progress(self.title, train.steps, first) as progress:
            for steps, batches in groups:
                state, stats = self.stepper(state, batches, len(steps))
                pending.append((len(steps), stats))
                step = steps.stop
                logs, validates, saves = (
                    step % every == 0 or step == train.steps for every in periods
                )
                logs = logs or validates or saves
                saves = saves or step in self.saver.milestones
                # Hosts must decide alike, so they go by the step and not by a clock or a signal.
                urgent = alone and (stop.number or time.perf_counter() - began >= REFRESH_SECONDS)
                if not (logs or saves or urgent):
                    continue
                last = self._read_back(pending, step, unlogged)
                unlogged.seconds += time.perf_counter() - began
                record = self._record(step, unlogged, last)
                status = f"loss {record['loss']:.3f}  {record['tokens_per_second']:,.0f} tokens/s"
                progress.update(step, status, unlogged.steps / unlogged.seconds)
                if validates:
                    values = self.stepper.settled(state).parameters
                    record |= self.validate(values)
                    if record["validation_loss"] is None:
                        self._diverge(step, "validation loss")
                if logs:
                    self.saver.check()
                    self.metrics.append(record)
                    self.log_step(record)
                    unlogged = Unlogged()
                stopping = hosts.largest(stop.number)
                if saves or stopping:
                    self._save(step, state, unlogged)
                if stopping:
                    break
                pending, began = [], time.perf_counter()
            self.saver.wait()
            if stopping := hosts.largest(stop.number):
                raise Stopped(stopping, f"Step {step} is saved.")
        return self.stepper.settled(state)

    def _read_back(self, pending: list[tuple[int, Stats]], step: int, unlogged: Unlogged) -> Stats:
        """Adds these steps to `unlogged`, and returns the last."""
        fetched = [
            jax.tree.map(operator.itemgetter(i), stacked)
            for count, stacked in jax.device_get(pending)
            for i in range(count)
        ]
        for number, stats in enumerate(fetched, step - len(fetched) + 1):
            if not math.isfinite(stats.loss_sum):
                self._diverge(number, "loss")
            if not math.isfinite(stats.gradient_norm):
                self._diverge(number, "gradient")
            for name, value in stats.aux.items():
                unlogged.aux[name] = unlogged.aux.get(name, 0.0) + float(value)
            unlogged.nats += float(stats.loss_sum)
            unlogged.targets += int(stats.targets)
            unlogged.steps += 1
        return fetched[-1]

    def _record(self, step: int, unlogged: Unlogged, last: Stats) -> dict[str, Any]:
        # JSON has no NaN, and a value that is only logged is no reason to stop.
        aux = {
            f"aux/{name}": total / max(unlogged.targets, 1) if math.isfinite(total) else None
            for name, total in unlogged.aux.items()
        }
        return {
            "step": step,
            "tokens": step * self.tokens_per_step,
            "loss": unlogged.nats / max(unlogged.targets, 1),
            "gradient_norm": float(last.gradient_norm),
            "learning_rate": float(last.learning_rate),
            "tokens_per_second": unlogged.steps * self.tokens_per_step / unlogged.seconds,
        } | aux

    def _save(self, step: int, state: State, unlogged: Unlogged) -> None:
        state = self.stepper.settled(state)
        items = {"parameters": state.parameters, "moments": state.moments}
        if not _is_finite(items):
            self._diverge(step, "updated state")
        self.verify_lock()
        self.metrics.flush()
        self.saver.save(Checkpoint(step, items, {"unlogged": dataclasses.asdict(unlogged)}))

    def _diverge(self, step: int, what: str) -> NoReturn:
        self.metrics.append({"step": step, "status": "non_finite"})
        self.metrics.flush()
        self.saver.wait()
        kept = self.saver.latest()
        saved = f"The checkpoint of step {kept} is kept." if kept else "No checkpoint was due yet."
        raise DivergedError(
            f"The {what} is not finite at step {step}. {saved} "
            "Try a lower train.learning_rate, in a new workdir."
        )
