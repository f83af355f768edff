"""Takes the steps: logging, validating and saving, with no wait for the device in between."""

import dataclasses
import math
import time
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import numpy as np

from posemb import console
from posemb.config.settings import Train
from posemb.data.examples import Batch
from posemb.errors import DivergedError
from posemb.models.parameters import Parameters
from posemb.runs.checkpoints import Checkpoints
from posemb.runs.metrics import Metrics
from posemb.runs.tracking import Tracker
from posemb.training.feed import Feed
from posemb.training.step import State, Stats

REFRESH_SECONDS = 2  # slow steps are read back sooner than log_every, to keep the bar moving


@dataclasses.dataclass(frozen=True)
class Loop:
    title: str
    train: Train
    tokens_per_step: int  # inputs, padding included
    take_steps: Callable[[State, Batch, int], tuple[State, Stats]]
    feed: Feed
    validate: Callable[[Parameters], float]
    checkpoints: Checkpoints
    metrics: Metrics
    tracker: Tracker

    def run(self, state: State) -> State:
        train, first = self.train, int(state.step)
        self.metrics.rewind(first)
        pending: list[tuple[int, Stats]] = []  # still on the device
        unlogged: list[Stats] = []
        busy, began = 0.0, time.perf_counter()
        periods = (train.log_every, train.validate_every, train.checkpoint_every)
        with console.Progress(self.title, train.steps, first) as progress:
            for steps, batches in self.feed.ahead(first, train.steps, periods):
                state, stats = self.take_steps(state, batches, len(steps))
                pending.append((len(steps), stats))
                step = steps.stop
                logs, validates, saves = (
                    step % every == 0 or step == train.steps for every in periods
                )
                logs = logs or validates or saves
                if not logs and time.perf_counter() - began < REFRESH_SECONDS:
                    continue
                unlogged += self._read_back(pending, step)
                pending = []
                busy += time.perf_counter() - began
                record = self._record(step, unlogged, busy)
                status = f"loss {record['loss']:.3f}  {record['tokens_per_second']:,.0f} tokens/s"
                progress.update(step, status, len(unlogged) / busy)
                if validates:
                    record["validation_loss"] = self.validate(state.parameters)
                    if not math.isfinite(record["validation_loss"]):
                        self._stop(step, "validation loss")
                if logs:
                    self.metrics.append(record)
                    self.tracker.log_step(record)
                    unlogged, busy = [], 0.0
                if saves:
                    self._save(step, state)
                began = time.perf_counter()
        return state

    def _read_back(self, pending: list[tuple[int, Stats]], step: int) -> list[Stats]:
        fetched = [
            Stats(*(column[i] for column in stacked))
            for count, stacked in jax.device_get(pending)
            for i in range(count)
        ]
        for number, stats in enumerate(fetched, step - len(fetched) + 1):
            if not math.isfinite(stats.nats):
                self._stop(number, "loss")
            if not math.isfinite(stats.gradient_norm):
                self._stop(number, "gradient")
        return fetched

    def _record(self, step: int, steps: list[Stats], seconds: float) -> dict[str, Any]:
        per_step = self.tokens_per_step
        return {
            "step": step,
            "tokens": step * per_step,
            "loss": sum(float(s.nats) for s in steps) / max(sum(int(s.targets) for s in steps), 1),
            "gradient_norm": float(steps[-1].gradient_norm),
            "learning_rate": float(steps[-1].learning_rate),
            "tokens_per_second": len(steps) * per_step / seconds,
        }

    def _save(self, step: int, state: State) -> None:
        items = {"parameters": state.parameters, "moments": state.moments}
        if not all(np.isfinite(x).all() for x in jax.tree.leaves(items)):
            self._stop(step, "updated state")
        self.checkpoints.save(step, items)

    def _stop(self, step: int, what: str) -> NoReturn:
        self.metrics.append({"step": step, "status": "non_finite"})
        kept = self.checkpoints.latest()
        saved = f"The checkpoint of step {kept} is kept." if kept else "No checkpoint was due yet."
        raise DivergedError(
            f"The {what} is not finite at step {step}. {saved} "
            "Try a lower train.learning_rate, in a new workdir."
        )
