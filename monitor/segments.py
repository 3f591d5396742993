"""The values of the plan's `segments`, numbered so that an exposure's fit in one small integer."""

import numpy as np

from monitor.compiled import Array
from monitor.rows import FLAG_AGE_SHIFT

MAX_VALUES = 254  # per segment; later ones share a label
MAX_LABEL = 64
MISSING, OTHER = "(missing)", "(other)"

Labels = dict[str, list[str]]


class Segments:
    def __init__(self, names: list[str]) -> None:
        self._numbers = {name: {MISSING: 0, OTHER: 1} for name in names}
        self._shifts = {name: 8 * index for index, name in enumerate(self._numbers)}

    def labels(self) -> Labels:
        return {name: list(numbers) for name, numbers in self._numbers.items()}

    def code(self, name: str, label: str) -> int:
        """An exposure's code is the sum of these over the segments."""
        numbers, label = self._numbers[name], label[:MAX_LABEL]
        if label not in numbers and len(numbers) < 2 + MAX_VALUES:
            numbers[label] = len(numbers)
        return numbers.get(label, numbers[OTHER]) << self._shifts[name]

    def recode(self, codes: Array, labels: Labels) -> Array:
        """Codes that another numbering gave, in this one. What lies above them is kept."""
        recoded = codes.astype(np.int64) >> FLAG_AGE_SHIFT << FLAG_AGE_SHIFT
        for name, numbers in split_codes(codes, labels).items():
            if name in self._numbers:
                recoded += np.array([self.code(name, label) for label in labels[name]])[numbers]
        return recoded


def split_codes(codes: Array, labels: Labels) -> dict[str, Array]:
    """For each segment, the indices into its labels."""
    return {name: (codes.astype(np.int64) >> 8 * index) & 0xFF for index, name in enumerate(labels)}
