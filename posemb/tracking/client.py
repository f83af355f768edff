"""Decides where wandb's runs go, checks the login, and starts them."""

import functools
import itertools
import os
import tempfile
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from etils import epath

from posemb.config.declaring import Flat, under
from posemb.config.schema import DEFAULTS, Wandb
from posemb.errors import UsageError, require, require_choice
from posemb.system import console, hosts, storage
from posemb.system.paths import is_remote

PREFIX = "wandb."
DELETED = "previously created and deleted"  # in the server's refusal of an id
# WANDB_MODE's values, as wandb.mode spells them.
MODES = {mode: mode for mode in ("offline", "online", "disabled")}
MODES |= {"dryrun": "offline", "run": "online", "shared": "online"}
REQUEST_SECONDS = 10
SERVICE = "WANDB_SERVICE"  # wandb puts the socket of this process's uploader in the environment


def imported() -> ModuleType:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    return wandb


def destination(given: Mapping[str, Any], stored: Wandb = DEFAULTS.wandb) -> Flat:
    """The `wandb.*` keys that a command was given, and those that the environment adds.

    `stored` is from the run that it works on. That may come from anyone, so it can neither put the
    command online nor choose the account. An online command's login is checked.
    """

    def chosen() -> Flat:
        options = under(given, PREFIX)
        mode, project = os.environ.get("WANDB_MODE"), os.environ.get("WANDB_PROJECT")
        if mode and "mode" not in options and stored.mode != "disabled":
            require_choice("WANDB_MODE", mode, MODES)
            options["mode"] = MODES[mode]
        # A stored config holds every default, as if someone had chosen it.
        if project and stored.project == DEFAULTS.wandb.project:
            options.setdefault("project", project)
        if stored.mode == "online" and "mode" not in options:
            console.note_once("wandb is offline. To log online, as this run did, set wandb.mode.")
            options["mode"] = "offline"
        is_online = options.get("mode") == "online"
        if stored.entity and "entity" not in options:
            options["entity"] = os.environ.get("WANDB_ENTITY") or None
            require(
                options["entity"] or not is_online,
                f"The run names the wandb entity {stored.entity!r}. Set WANDB_ENTITY to that, or "
                "to another entity to upload to.",
            )
        if is_online:
            check_login(options.get("project", stored.project))
        return {PREFIX + name: value for name, value in options.items()}

    return hosts.on_host_zero(chosen)


def chosen_for(stored: Wandb, given: Mapping[str, Any]) -> Wandb:
    """A stored run's options, overridden by the environment and then by `given`."""
    return stored.replace(**under(destination(given, stored), PREFIX))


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


def start(options: Wandb, folder: epath.Path, patience: float, id: str, **arguments: Any) -> Any:
    """Starts the first of `id`, `id-2`, `id-3` and so on that was not deleted in wandb.

    The client retries a deleted id for 90 seconds before it says so, so the folder remembers them.
    """
    record = folder / "wandb" / "deleted_ids.json"
    deleted = storage.read_json(record) if record.exists() else []
    for candidate in itertools.chain([id], (f"{id}-{n}" for n in itertools.count(2))):
        if candidate in deleted:
            continue
        try:
            return _init(options, folder, patience, id=candidate, **arguments)
        except Exception as error:  # wandb has many kinds, with no common base
            if DELETED not in str(error):
                raise
        console.note(f"The wandb run {candidate} was deleted, so a new one takes its place.")
        deleted.append(candidate)
        storage.write_json(record, deleted)


def _init(options: Wandb, folder: epath.Path, patience: float, **arguments: Any) -> Any:
    """The run's `finish` waits `patience` seconds."""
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
        **(unwatched if options.mode == "offline" else {}),
    )
    return wandb.init(
        **vars(options), dir=os.fspath(folder), reinit="create_new", settings=settings, **arguments
    )
