"""`posemb harness`: loads every task first, then runs each, and gives a status if one cannot."""

import contextlib
import json
import os
from collections.abc import Sequence
from typing import Any

import lm_eval
from lm_eval.tasks import TaskManager
from lm_eval.utils import handle_non_serializable

from posemb.errors import OutOfMemoryError, UsageError, require, suggest
from posemb.evaluation import lm_tasks, ruler_tasks
from posemb.evaluation.prompting import UnsupportedLengthError
from posemb.harness.model import PosembLM
from posemb.models.generation import NonFiniteError
from posemb.system import console

STATUSES = {
    UnsupportedLengthError: "unsupported",
    NonFiniteError: "non_finite",
    OutOfMemoryError: "out_of_memory",
}


def run_tasks(
    model: PosembLM,
    names: Sequence[str],
    limit: int | None = None,
    num_fewshot: int | None = None,
    download: bool = False,
) -> dict[str, dict[str, Any]]:
    """Returns each task's `status` and, if that is ok, all that the harness reports."""
    require(
        not {"ruler", "longcxt", *ruler_tasks.TASKS} & set(names),
        "RULER's scores go by length, so it is one of the protocols. Run `posemb eval "
        "--config.eval.protocols=ruler`.",
    )
    # Listing the harness's own tasks reads thousands of files.
    manager = TaskManager(include_defaults=not all(map(os.path.isfile, names)))
    loaded = {name: _load(manager, name, download) for name in dict.fromkeys(names)}
    tasks = [task for group in loaded.values() for task in group["tasks"].values()]
    require(
        model.window is None or any(task.OUTPUT_TYPE == "loglikelihood_rolling" for task in tasks),
        "--window is for tasks that score whole documents, and none of these does. Remove it.",
    )
    results = {}
    for name, group in loaded.items():
        # The first group holds all the rest.
        chosen = [*group["groups"].values()][:1] or [*group["tasks"].values()]
        options = {"task_manager": manager, "limit": limit, "num_fewshot": num_fewshot}
        try:
            reported = lm_eval.simple_evaluate(model=model, tasks=chosen, **options)
            results[name] = {"status": "ok"} | reported
        except tuple(STATUSES) as error:
            console.note(f"{name}: {error}")
            results[name] = {"status": STATUSES[type(error)], "reason": str(error)}
    return results


def as_json(results: dict[str, Any]) -> str:
    return json.dumps(results, indent=2, default=handle_non_serializable) + "\n"


def _load(manager: TaskManager, name: str, download: bool) -> dict[str, Any]:
    if name not in manager.all_tasks and not os.path.isfile(name):
        hint = suggest(name, manager.all_tasks)
        raise UsageError(
            f"There is no task or file {name!r}. "
            + (hint if hint.startswith("Did") else "`lm-eval ls tasks` lists the tasks.")
        )
    try:
        with lm_tasks.seeded(), contextlib.nullcontext() if download else lm_tasks.offline():
            loaded = manager.load([name])
    except Exception as error:  # a task is anyone's YAML and Python
        said = f"{type(error).__name__}: {error}"
        if not download and _is_download(error):
            raise UsageError(
                f"{name} needs a download ({said}). To fetch it, run this command with "
                "--download, on a machine that has a connection."
            ) from error
        raise UsageError(f"The task {name} cannot be loaded. {said}") from error
    for task in loaded["tasks"].values():
        require(
            not getattr(task, "UNSAFE_CODE", False),
            f"{name} runs the code that a model writes. To allow that, call "
            "lm_eval.simple_evaluate from Python, with confirm_run_unsafe_code=True.",
        )
        require(not getattr(task, "MULTIMODAL", False), f"{name} is not all text. Leave it out.")
    return loaded


def _is_download(error: BaseException | None) -> bool:
    """Whether a failed connection caused the error. Each library wraps that in its own errors."""
    while error and not isinstance(error, ConnectionError):
        error = error.__cause__ or error.__context__
    return error is not None
