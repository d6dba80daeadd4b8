"""Progress bars, on stderr and only for a terminal."""

from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")


def progress(items: Iterable[Item], label: str) -> Iterable[Item]:
    return tqdm(items, desc=label, leave=False, disable=None)
