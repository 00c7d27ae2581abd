"""Numbers with error bars, as text."""

from collections.abc import Sequence

import numpy as np

from fbsde_keras.errors import Array

MOST_PRINTED, FEW_PRINTED = 24, 6  # Entries. The first still fit a screen; of more, a few stand.
Row = tuple[str, str]


def with_error(value: float, error: float) -> str:
    """The value to the digits that its error bar supports."""
    digits = 7
    if value and error and np.isfinite([value, error]).all():
        digits = int(np.clip(np.floor(np.log10(abs(value))) - np.floor(np.log10(error)) + 2, 1, 15))
    return f"{value:#.{digits}g} +- {error:.2g}"


def entries(name: str, values: Array, errors: Array) -> list[Row]:
    """A row for each entry of an array of any shape."""
    texts = list(map(with_error, values.ravel(), errors.ravel()))
    return labelled(name, texts, values.shape)


def labelled(name: str, texts: Sequence[str], shape: tuple[int, ...]) -> list[Row]:
    if len(texts) == 1:
        return [(name, texts[0])]
    shown = len(texts) if len(texts) <= MOST_PRINTED else FEW_PRINTED
    pairs = zip(np.ndindex(shape), texts[:shown], strict=False)
    rows = [(f"{name}{list(index)}", text) for index, text in pairs]
    return rows + [("...", f"{len(texts) - shown} more components")] * (shown < len(texts))


def table(rows: Sequence[Row]) -> str:
    width = max(len(label) for label, _ in rows)
    return "\n".join(f"{label:<{width}}  {text}" for label, text in rows)
