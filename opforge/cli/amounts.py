"""Reads numbers of parameters, tokens and bytes as people type them."""

import re
from collections.abc import Mapping
from decimal import Decimal

_AMOUNT = re.compile(r"((?:[1-9]\d{0,2}(?:[,_ ]\d{3})+|\d*)(?:\.\d*)?(?:e[+-]?\d{1,3})?)\s*([a-z]*)", re.ASCII)
_POWERS_OF_TEN = {"": 0, "k": 3, "m": 6, "million": 6, "b": 9, "bn": 9, "g": 9, "billion": 9, "t": 12}
_COUNT_UNITS = {unit: 10**power for unit, power in _POWERS_OF_TEN.items()}
_MOST_PARAMETERS = 10**15
SIZE_UNITS = {
    letter + ending: 2**power for letter, power in (("m", 20), ("g", 30), ("t", 40)) for ending in ("", "b", "i", "ib")
}
"""Memory is sold in powers of two, whichever way its unit is written."""
_SMALLEST_SIZE, _LARGEST_SIZE = 1 << 28, 1 << 46
_MOST_GIB_WITHOUT_A_UNIT = {"--gpu": 512, "--host": 4096}


def read_count(text: str) -> int:
    count = _amount(text, _COUNT_UNITS)
    if 1 <= count <= _MOST_PARAMETERS and _is_whole(count, text):
        return round(count)
    raise ValueError(
        f"{text!r} is not a whole number of parameters from 1 to {_MOST_PARAMETERS:g}. "
        "Write it as 8B, 350m or 1.2e9, with a point for decimals."
    )


def read_size(flag: str, text: str) -> int:
    if (alone := _amount(text, {"": 1})) > _MOST_GIB_WITHOUT_A_UNIT[flag]:
        raise ValueError(
            f"{flag} {text!r} would mean {alone:,.0f} GiB, and is more likely a product's name or a count of MiB. "
            "Write it as 24, 24GB or 24564MiB."
        )
    size = _amount(text, SIZE_UNITS | {"": SIZE_UNITS["g"]})
    if _SMALLEST_SIZE <= size <= _LARGEST_SIZE:
        return round(size)
    raise ValueError(
        f"{flag} {text!r} is not a size from 256 MiB to 64 TiB. Write it as 24, 24GB or 24564MiB, with a point for "
        "decimals. A number alone counts GiB."
    )


def read_whole(flag: str, text: str, most: int) -> int:
    """A length of 4k is 4,096 tokens."""
    number = _amount(text, {"": 1, "k": 1 << 10, "m": 1 << 20})
    if 1 <= number <= most and _is_whole(number, text):
        return round(number)
    raise ValueError(f"{flag} {text!r} is not a whole number from 1 to {most:,}. Write it in digits, such as 16.")


def _is_whole(number: Decimal, text: str) -> bool:
    # In 4.000 the point may well stand between thousands.
    return number == round(number) and not re.fullmatch(r"\d+\.\d{3}", text.strip())


def _amount(text: str, units: Mapping[str, int]) -> Decimal:
    """It is 0 if the text is no number with one of the units."""
    found = _AMOUNT.fullmatch(" ".join(text.lower().split()))
    digits = re.sub("[,_ ]", "", found[1]) if found else ""
    if not (found and re.match(r"\.?\d", digits) and found[2] in units):
        return Decimal(0)
    # In 1,235B the comma may well be a decimal one.
    return Decimal(0) if found[2] and "," in found[1] else Decimal(digits) * units[found[2]]
