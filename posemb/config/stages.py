"""`stages`, a list of overrides. As dotted keys it is numbered from 1: stages.2.train.length."""

from collections.abc import Mapping
from typing import Any

from posemb.config.declaring import Flat, under
from posemb.errors import require

NAME, PREFIX, MOST_STAGES = "stages", "stages.", 16
REMEDY = "Give a list of overrides in a config file, or keys such as stages.2.train.length."


def numbered(listed: Any) -> dict[str, Any]:
    """The list as a section."""
    require(
        isinstance(listed, list | tuple) and all(hasattr(one, "items") for one in listed),
        f"stages cannot be {listed!r}. {REMEDY}",
    )
    require(
        not listed or listed[-1], "The last of stages sets nothing. Give it keys, or remove it."
    )
    return {str(number): one for number, one in enumerate(listed, 1)}


def own_key(key: str) -> str:
    """The key without its stage, if it has one."""
    return key.split(".", 2)[-1] if key.startswith(PREFIX) else key


def split(flat: Mapping[str, Any]) -> tuple[Flat, list[Flat]]:
    """The keys outside `stages`, and those of each stage in turn."""
    numbers = {key.split(".")[1] for key in flat if key.startswith(PREFIX)}
    for number in numbers:
        require(
            number in map(str, range(1, MOST_STAGES + 1)) and PREFIX + number not in flat,
            f"{PREFIX}{number} is no stage's key. Stages count from 1 to {MOST_STAGES}. {REMEDY}",
        )
    last = max(map(int, numbers), default=0)
    stages = [under(flat, f"{PREFIX}{number}.") for number in range(1, last + 1)]
    return {key: value for key, value in flat.items() if not key.startswith(PREFIX)}, stages
