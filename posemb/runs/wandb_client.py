"""Decides where wandb's runs go, checks the login, and starts them."""

import functools
import os
import tempfile
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from etils import epath

from posemb import console, hosts
from posemb.errors import UsageError, require, require_choice
from posemb.paths import is_remote

MODE, PROJECT, ENTITY = "wandb.mode", "wandb.project", "wandb.entity"
DEFAULT_PROJECT = "posemb"
# WANDB_MODE's values, as wandb.mode spells them.
MODES = {mode: mode for mode in ("offline", "online", "disabled")}
MODES |= {"dryrun": "offline", "run": "online", "shared": "online"}
REQUEST_SECONDS = 10
SERVICE = "WANDB_SERVICE"  # wandb puts the socket of this process's uploader in the environment


def imported() -> ModuleType:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    return wandb


def destination(given: Mapping[str, Any], stored: Mapping[str, Any] = {}) -> dict[str, Any]:
    """The `wandb.*` keys that a command was given, and those that the environment adds.

    `stored` is the config of the run that it works on. That may come from anyone, so it can neither
    put the command online nor choose the account. An online command's login is checked.
    """

    def chosen() -> dict[str, Any]:
        found = {key: value for key, value in given.items() if key.startswith("wandb.")}
        mode, project = os.environ.get("WANDB_MODE"), os.environ.get("WANDB_PROJECT")
        if mode and MODE not in found and stored.get(MODE) != "disabled":
            require_choice("WANDB_MODE", mode, MODES)
            found[MODE] = MODES[mode]
        # A stored config holds every default, as if someone had chosen it.
        if project and stored.get(PROJECT, DEFAULT_PROJECT) == DEFAULT_PROJECT:
            found.setdefault(PROJECT, project)
        if stored.get(MODE) == "online" and MODE not in found:
            console.note_once("wandb is offline. To log online, as this run did, set wandb.mode.")
            found[MODE] = "offline"
        is_online = found.get(MODE) == "online"
        if stored.get(ENTITY) and ENTITY not in found:
            found[ENTITY] = os.environ.get("WANDB_ENTITY") or None
            require(
                found[ENTITY] or not is_online,
                f"The run names the wandb entity {stored[ENTITY]!r}. Set WANDB_ENTITY to that, or "
                "to another entity to upload to.",
            )
        if is_online:
            check_login({**stored, **found}.get(PROJECT, DEFAULT_PROJECT))
        return found

    return hosts.on_host_zero(chosen)


@functools.cache
def check_login(project: str) -> None:
    """Refuses a bad project name or login. An outage only warns, as the files keep all results."""
    wandb = imported()
    try:
        wandb.Settings(project=project)
    except wandb.errors.UsageError as error:
        raise UsageError(f"{error}. Set wandb.project to another name.") from None
    try:
        wandb.Api(timeout=REQUEST_SECONDS)  # wandb.login would do nothing under WANDB_MODE=offline
    except Exception as error:  # wandb has many kinds, with no common base
        is_mistake = isinstance(error, wandb.errors.UsageError | wandb.errors.AuthenticationError)
        if is_mistake and (error.__cause__ is None or http_status(error) in (401, 403)):
            raise UsageError(
                f"wandb cannot log in ({error}). Run `wandb login --relogin` or set "
                "WANDB_API_KEY. To work without an account, leave wandb offline."
            ) from None
        console.note_once(f"Warning: wandb's login could not be checked ({error}).")


def http_status(error: BaseException) -> int | None:
    """The HTTP status of the server's reply, if a reply caused the error."""
    for cause in (error, error.__cause__, error.__context__):
        if status := getattr(getattr(cause, "response", None), "http_status", None):
            return status
    return None


def start(options: Mapping[str, Any], folder: epath.Path, patience: float, **arguments: Any) -> Any:
    """`options` is a config's `wandb` section. The run's `finish` waits `patience` seconds."""
    wandb = imported()
    if is_remote(folder):  # wandb needs a disk
        folder = tempfile.mkdtemp(prefix="posemb-wandb-")
    unwatched = {"x_disable_meta": True, "x_disable_stats": True}
    settings = wandb.Settings(
        silent=True,
        console="off",
        symlink=False,
        disable_git=True,
        table_raise_on_max_row_limit_exceeded=True,
        finish_timeout=os.environ.get("WANDB_FINISH_TIMEOUT") or patience,
        finish_timeout_raises=True,
        **(unwatched if options["mode"] == "offline" else {}),
    )
    return wandb.init(
        **options, dir=os.fspath(folder), reinit="create_new", settings=settings, **arguments
    )
