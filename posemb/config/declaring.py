"""How a config key is declared, and how dotted keys become a checked, frozen section."""

import dataclasses
import enum
import functools
import typing
from collections.abc import Mapping
from typing import Any, Self

import pydantic

from posemb.config.values import brief, fit
from posemb.errors import UsageError, require, suggest

Flat = dict[str, Any]  # by dotted key


class Change(enum.Enum):
    """When a key may take another value. The first three decide the weights."""

    NEVER = enum.auto()
    FINE_TUNING = enum.auto()  # in a run that starts from these weights
    VARIANT = enum.auto()  # also when they are scored, and then it names a variant
    MOVED = enum.auto()  # it locates text or a tokenizer, which a run identifies by content
    RESUMING = enum.auto()  # whenever training goes on
    ANY_TIME = enum.auto()


@dataclasses.dataclass(frozen=True)
class For:
    """The objectives that use a key, and its default under them. Any other refuses the key."""

    objectives: tuple[str, ...]
    default: Any = None


@dataclasses.dataclass(frozen=True)
class Key:
    """All that a key's declaration says, apart from its meaning, which is its docstring."""

    kind: Any  # its type, without its limits
    default: Any
    change: Change
    only: For | None
    most: float | None

    @property
    def is_open(self) -> bool:
        """Whether it holds options, whose names a plug-in decides."""
        return typing.get_origin(self.kind) is dict


class Section(pydantic.BaseModel):
    """A group of keys. The marks in a key's annotation are a `Change`, a `For` and its limits."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid")

    @classmethod
    @functools.cache
    def declared(cls) -> dict[str, Key]:
        """Every key by its dotted name. A section's `Change` holds for all keys in it."""
        keys, kinds = {}, typing.get_type_hints(cls)
        for name, field in cls.model_fields.items():
            kind, marks = kinds[name], {type(mark): mark for mark in field.metadata}
            if (
                isinstance(kind, type)
                and typing.get_origin(kind) is None
                and issubclass(kind, Section)
            ):
                for inner, key in kind.declared().items():
                    change = marks.get(Change, key.change)
                    keys[f"{name}.{inner}"] = dataclasses.replace(key, change=change)
            else:
                most = next((mark.le for mark in field.metadata if hasattr(mark, "le")), None)
                change = marks.get(Change, Change.NEVER)
                keys[name] = Key(kind, field.default, change, marks.get(For), most)
        return keys

    @classmethod
    def owner(cls, key: str, prefix: str = "") -> str:
        """The declared key that this one is, or that holds it as an option."""
        keys = cls.declared()
        if key in keys and not keys[key].is_open:
            return key
        for name, declared in keys.items():
            if declared.is_open and key.startswith(f"{name}."):
                return name
        require(
            not any(f"{name}.".startswith(f"{key}.") for name in keys),
            f"{prefix}{key} is a section. Set the keys inside it, as in {prefix}{key}.NAME=VALUE.",
        )
        namesakes = [name for name in keys if name.endswith("." + key.rpartition(".")[2])]
        hint = suggest(prefix + (namesakes[0] if namesakes else key), [prefix + k for k in keys])
        raise UsageError(f"There is no config key {prefix + key!r}. {hint}")

    @classmethod
    def of(cls, flat: Mapping[str, Any], prefix: str = "") -> Self:
        """Converts values, which may be text, to their keys' types. Options stay as they are."""
        converted: Flat = {}
        for key, value in flat.items():
            if (owner := cls.owner(key, prefix)) == key:
                converted[key] = fit(prefix + key, value, cls.declared()[key].kind)
                require(
                    converted[key] != "", f"{prefix}{key} is empty. Give it a value, or unset it."
                )
            else:
                converted.setdefault(owner, {})[key.removeprefix(f"{owner}.")] = value
        return cls._within_limits(nest(converted), prefix)

    @classmethod
    def _within_limits(cls, tree: dict[str, Any], prefix: str = "") -> Self:
        try:
            return cls.model_validate(tree)
        except pydantic.ValidationError as errors:
            error = errors.errors()[0]
            place = ".".join(map(str, error["loc"]))
            key = next((k for k in cls.declared() if f"{place}.".startswith(f"{k}.")), place)
            rule = (
                error["msg"].replace("Input should", "It must").replace("Tuple should", "It must")
            )
            rule = rule.partition(" after validation")[0]
            raise UsageError(f"{prefix}{key} cannot be {brief(error['input'])}. {rule}.") from None

    def replace(self, **changes: Any) -> Self:
        """Returns a checked copy. A dict that is given for a section changes the keys inside it."""
        return self._within_limits(self._tree(changes, only_unset=False))

    def filled(self, **defaults: Any) -> Self:
        """As `replace`, but only for the keys that are unset."""
        return self._within_limits(self._tree(defaults, only_unset=True))

    def _tree(self, changes: Mapping[str, Any], only_unset: bool) -> dict[str, Any]:
        tree = dict(vars(self))
        for name, value in changes.items():
            if isinstance(tree[name], Section) and isinstance(value, Mapping):
                tree[name] = tree[name]._tree(value, only_unset)
            elif tree[name] is None or not only_unset:
                tree[name] = value
        return tree

    def get(self, key: str) -> Any:
        """The value of a dotted key. An option that is not set has None."""
        name, _, rest = key.partition(".")
        value = getattr(self, name)
        return value.get(rest) if rest else value

    @property
    def flat(self) -> Flat:
        flat: Flat = {}
        for key, declared in self.declared().items():
            if declared.is_open:
                flat |= {f"{key}.{name}": value for name, value in self.get(key).items()}
            else:
                flat[key] = self.get(key)
        return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        *path, name = key.split(".")
        node = tree
        for section in path:
            node = node.setdefault(section, {})
        node[name] = value
    return tree


def under(flat: Mapping[str, Any], prefix: str) -> Flat:
    return {key.removeprefix(prefix): v for key, v in flat.items() if key.startswith(prefix)}
