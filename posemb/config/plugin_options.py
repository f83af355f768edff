"""Finds each plug-in by its role, and checks the options of all but the position methods."""

import inspect
from collections.abc import Callable, Collection

from posemb.config.declaring import Flat, under
from posemb.config.method_options import find_method
from posemb.config.schema import DEFAULTS, Settings, Train
from posemb.config.values import fit
from posemb.data import tasks
from posemb.data.sampler import Sampler
from posemb.errors import require, suggest
from posemb.evaluation.evaluator import EVALUATORS
from posemb.mixers import MIXERS
from posemb.optimizers import OPTIMIZERS, SHARED_KEYS, SUPPLIED
from posemb.plugins import Plugin, keywords, name_of
from posemb.system.user_code import UserCode

# A method's role is the name of its stack, and an evaluator's is this prefix and its own name.
TASK, MIXER, OPTIMIZER, EVALUATOR = "task", "mixer", "optimizer", "evaluator."
# Loads a plug-in from its role and spec, or returns None if the current command does not need it.
Find = Callable[[str, str], Plugin | None]
# The optional `eval.*` keys that only some evaluators read.
EVALUATOR_KEYS = ("controls", "stride", "targets_per_window", "examples")


def find_plugin(role: str, spec: str, code: UserCode | None = None) -> Plugin:
    """Loads the plug-in that `spec` names. If `code` is given, it runs instead of the file."""
    kinds = {TASK: tasks.TASKS, MIXER: MIXERS, OPTIMIZER: OPTIMIZERS}
    kind = EVALUATORS if role.startswith(EVALUATOR) else kinds.get(role)
    return kind.load(spec, code) if kind else find_method(spec, code)


def specs_of(settings: Settings) -> dict[str, str]:
    """What these settings name for each role, apart from the methods."""
    specs = {OPTIMIZER: settings.train.optimizer}
    if settings.model.mixer:
        specs[MIXER] = settings.model.mixer
    if settings.data.source.startswith(tasks.PREFIX):
        specs[TASK] = settings.data.source.removeprefix(tasks.PREFIX)
    return specs | {EVALUATOR + name_of(spec): spec for spec in settings.eval.protocols or ()}


def load_plugins(
    settings: Settings, find: Find
) -> tuple[Settings, dict[str, Plugin], Sampler | None]:
    """Returns the settings with checked options, the plug-ins by role, and a task's sampler."""
    specs = specs_of(settings)
    plugins = {role: plugin for role, spec in specs.items() if (plugin := find(role, spec))}
    if optimizer := plugins.get(OPTIMIZER):
        settings = settings.replace(
            train={"optimizer_options": _of_optimizer(settings.train, optimizer)}
        )
    if mixer := plugins.get(MIXER):
        options = of_mixer(settings.model.mixer_options, mixer)
        settings = settings.replace(model={"mixer_options": options})
    if evaluators := {p.name: p for role, p in plugins.items() if role.startswith(EVALUATOR)}:
        _check_evaluators(settings, evaluators)
        settings = settings.replace(eval={"protocol_options": _of_evaluators(settings, evaluators)})
    if TASK in plugins:
        settings, sampler = _with_task(settings, plugins[TASK])
        return settings, plugins, sampler
    require(not settings.data.task_options, "data.task_options need a task as data.source.")
    require(not settings.eval.task_options, "eval.task_options need a task as data.source.")
    return settings, plugins, None


def _parameters(plugin: Plugin) -> dict[str, inspect.Parameter]:
    is_class = inspect.isclass(plugin.factory)
    parameters = keywords(plugin.factory.__init__ if is_class else plugin.factory)[is_class:]
    return {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}


def _checked(given: Flat, prefix: str, plugin: Plugin, supplied: Collection[str] = ()) -> Flat:
    """Checks the options under this prefix. Defaults are dropped, to keep the label."""
    known = {name: p for name, p in _parameters(plugin).items() if name not in supplied}
    for name, parameter in known.items():
        needed = parameter.default is parameter.empty
        require(name in given or not needed, f"{plugin.where} needs {prefix}{name}. Set it.")
    options = {}
    for name, value in given.items():
        hint = "A config key of its own gives that." if name in supplied else suggest(name, known)
        require(name in known, f"{plugin.where} takes no option {name!r}. {hint}")
        if value is not None or known[name].default is not None:
            value = fit(prefix + name, value, known[name].annotation)
        if value != known[name].default:
            options[name] = value
    return options


def mixer_defaults(plugin: Plugin) -> Flat:
    return {name: option.default for name, option in [*_parameters(plugin).items()][2:]}


def of_mixer(given: Flat, plugin: Plugin) -> Flat:
    supplied = [*_parameters(plugin)][:2]
    require(len(supplied) == 2, f"{plugin.where} must be built from dims and rngs. Add them.")
    return _checked(given, "model.mixer_options.", plugin, supplied)


def _of_optimizer(train: Train, plugin: Plugin) -> Flat:
    takes = _parameters(plugin)
    require(
        "learning_rate" in takes,
        f"{plugin.where} must take learning_rate, which is the schedule. Add that argument.",
    )
    for name in SHARED_KEYS:
        require(
            name in takes or getattr(train, name) == getattr(DEFAULTS.train, name),
            f"{plugin.where} has no argument {name}, so train.{name} would do nothing. Unset it.",
        )
    return _checked(train.optimizer_options, "train.optimizer_options.", plugin, SUPPLIED)


def optimizer_arguments(plugin: Plugin, train: Train, **supplied: object) -> Flat:
    offered = supplied | {name: getattr(train, name) for name in SHARED_KEYS}
    takes = _parameters(plugin)
    return {name: v for name, v in offered.items() if name in takes} | train.optimizer_options


def _with_task(settings: Settings, plugin: Plugin) -> tuple[Settings, Sampler]:
    data, takes = settings.data, _parameters(plugin)
    options = _checked(data.task_options, "data.task_options.", plugin, ["symbols"])
    symbols = {}
    if "symbols" in takes:
        count = symbols["symbols"] = data.symbols or takes["symbols"].default
        require(isinstance(count, int), f"{plugin.where} needs data.symbols. Set it.")
        require(plugin.code or count <= 26, f"data.symbols must be from 2 to 26, not {count}.")
    require(
        symbols or data.symbols is None, f"data.symbols does nothing for {data.source}. Unset it."
    )
    sampler = Sampler(plugin, options | symbols)
    _check_task(settings, plugin, sampler)
    # Evaluation keeps only the options that differ from training's.
    scored = _checked(
        options | settings.eval.task_options, "eval.task_options.", plugin, ["symbols"]
    )
    changed = {
        name: scored.get(name, option.default)
        for name, option in takes.items()
        if scored.get(name, option.default) != options.get(name, option.default)
    }
    changes = {"data": {"task_options": options, **symbols}, "eval": {"task_options": changed}}
    return settings.replace(**changes), sampler


def _check_task(settings: Settings, plugin: Plugin, sampler: Sampler) -> None:
    architecture, length = settings.model.architecture, settings.train.length
    least, shortest = settings.data.min_length, sampler.shortest
    require(
        sampler.classes or architecture != "encoder",
        f"An encoder can only classify, and the answer to {plugin.name} is a sequence. "
        "Choose another architecture.",
    )
    scored = *(settings.eval.lengths or ()), *(settings.train.validation_lengths or ())
    require(
        min(length, *scored) >= shortest,
        f"{plugin.name} needs train.length and eval.lengths of at least {shortest}.",
    )
    require(
        least is None or shortest <= least <= length,
        f"data.min_length must be from {shortest}, the least that {plugin.name} has, to "
        f"train.length={length}, not {least}.",
    )
    require(
        sampler.answer_length(length) or architecture == "decoder",
        f"{plugin.name} scores the tokens of one sequence, which needs model.architecture=decoder.",
    )


def _of_evaluators(settings: Settings, listed: dict[str, Plugin]) -> Flat:
    given = settings.eval.protocol_options
    options: Flat = {}
    for key in given:
        name, dot, _ = key.partition(".")
        require(
            dot and name in listed,
            f"eval.protocol_options.{key} must name one of eval.protocols, then its option. "
            + suggest(name, listed),
        )
    for name, plugin in listed.items():
        own = _checked(under(given, f"{name}."), f"eval.protocol_options.{name}.", plugin)
        options |= {f"{name}.{option}": value for option, value in own.items()}
    return options


def _check_evaluators(settings: Settings, listed: dict[str, Plugin]) -> None:
    objective, has_source = (
        settings.data.objective,
        settings.model.architecture == "encoder_decoder",
    )
    require(
        len(listed) == len(settings.eval.protocols or ()), "Two of eval.protocols have one name."
    )

    def allows(cls: type) -> bool:
        return objective in cls.objectives and (has_source or not cls.control_for)  # type: ignore[attr-defined]

    built_in = {name: EVALUATORS.built_in(name) for name in EVALUATORS.names}
    allowed = ", ".join(name for name, cls in built_in.items() if allows(cls))
    for name, plugin in listed.items():
        cls = plugin.factory
        require(not plugin.code or name not in built_in, f"{name} is a built-in's name. Rename it.")
        require(allows(cls), f"eval.protocols for {objective} can hold {allowed}, not {name}.")
        require(
            cls.control_for in (None, *listed),
            f"{name} is a control for {cls.control_for}. List both in eval.protocols.",
        )
    for key in (key for key in EVALUATOR_KEYS if (key, objective) != ("examples", "task")):
        readers = [n for n, cls in built_in.items() if key in cls.reads_keys and allows(cls)]
        is_read = any(key in plugin.factory.reads_keys for plugin in listed.values())
        require(
            is_read or not getattr(settings.eval, key),
            f"eval.{key} does nothing for {', '.join(listed)}. Unset it"
            + (f": it needs the {' or '.join(readers)} protocol." if readers else "."),
        )
