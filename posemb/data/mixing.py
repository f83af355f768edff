"""Interleaves endless Grain datasets by weight."""

import sys
from collections.abc import Sequence

import grain

PRECISION = 1 << 40


def mixed(datasets: Sequence[grain.MapDataset], weights: Sequence[float]) -> grain.MapDataset:
    return grain.MapDataset.select_from_datasets(datasets, _ByWeight(weights))


class _ByWeight(grain.transforms.DatasetSelectionMap):
    """Gives each dataset its share of any run of examples, to within one for each dataset.

    `MapDataset.mix` would round the weights down to hundredths of the smallest.
    """

    def __init__(self, weights: Sequence[float]) -> None:
        self._weights = [max(round(PRECISION * weight / sum(weights)), 1) for weight in weights]

    def __len__(self) -> int:
        return sys.maxsize

    def __getitem__(self, index: int) -> tuple[int, int]:
        """Returns the dataset that gives this example, and how many it has given before."""
        rest = sum(self._weights)
        for dataset, weight in enumerate(self._weights[:-1]):
            given = index * weight // rest
            if (index + 1) * weight // rest > given:
                return dataset, given
            index, rest = index - given, rest - weight  # its place among the other datasets'
        return len(self._weights) - 1, index
