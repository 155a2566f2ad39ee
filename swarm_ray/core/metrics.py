"""Extracts numeric metrics from the output of a loop task's checks."""

import json
import math
import re
from collections.abc import Iterator

from swarm_ray.utils.text import get_text_after_truncation

METRIC_NAME_REGEX = r"[^\W\d][\w./@-]{0,99}"
NUMBER_REGEX = r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?"
UNITS: dict[str, tuple[str, float]] = {
    **dict.fromkeys(("B", "bytes"), ("bytes", 1)),
    "kB": ("bytes", 1000),
    **{f"{prefix}B": ("bytes", 1000**power) for power, prefix in enumerate("KMGT", 1)},
    **{f"{prefix}iB": ("bytes", 1024**power) for power, prefix in enumerate("KMGT", 1)},
    "ns": ("nanoseconds", 1),
    **dict.fromkeys(("us", "µs"), ("nanoseconds", 10**3)),
    "ms": ("nanoseconds", 10**6),
    **dict.fromkeys(("s", "sec", "seconds"), ("nanoseconds", 10**9)),
    **dict.fromkeys(("min", "minutes"), ("nanoseconds", 60 * 10**9)),
    **dict.fromkeys(("h", "hours"), ("nanoseconds", 3600 * 10**9)),
}
"""Each unit's base unit, and its size in that base unit."""
UNIT_REGEX = "|".join(UNITS)
# In `mean=3 min=1` and `mean: 3 min rate: 1`, the word after the number begins the next name.
_SEPARATED_UNIT_REGEX = rf"(?: (?:{UNIT_REGEX})(?![\w/-]|[ \t]*[=:])(?:(?<!min)|(?! \w)))?"
_PAIR_PATTERN = re.compile(
    rf"""(?<![\w./@-])({METRIC_NAME_REGEX})["']?[ \t]*[=:](?!=)[ \t]*"""
    rf"(?=([^\s;|)\]}}]{{0,64}}(?:(?<=\d){_SEPARATED_UNIT_REGEX})?))"
)
_VALUE_PATTERN = re.compile(
    rf"""(?:(?:np\.float\d+|tensor)\()?["']?({NUMBER_REGEX})(?:%| ?({UNIT_REGEX}))?["']?(?:\.|,(?!\d).*)?"""
)
_GROUPED_NUMBER_PATTERN = re.compile(r"[-+]?[1-9]\d{0,2}(?:(?:,\d{3})+\.\d+|(?:,\d{3}){2,})")
_ANSI_ESCAPE_PATTERN = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_JSON_OBJECT_START_PATTERN = re.compile(r'^[ \t]*(\{)\s*"', re.MULTILINE)
_LABEL_BOUNDARY_PATTERN = re.compile(r"[\d,;|\r\n]")
_WORD_PATTERN = re.compile(r"[^\W\d]+")
_REFERENCE_WORDS = {"baseline", "best", "expected", "goal", "initial", "old", "prev", "previous", "reference", "target"}
_NON_LABEL_WORDS = {"and", "current", "final", "with"}

type Quantity = tuple[float, str]
"""A value and its unit, which may be empty."""


def parse_metrics(output: str) -> dict[str, float]:
    """Return the last value of each `name=value`, `name: value` or JSON key in `output`.

    A metric is omitted if its last value is not a finite number. It is also omitted if its values differ under
    different labels, as in `train acc` and `val acc`, until a value with no label follows. The key of a value
    with a unit includes it: `mem=3GB` gives `{"mem[GB]": 3}`.
    """
    values_by_name: dict[str, dict[str, Quantity]] = {}
    for name, label, value in _parse_readings(_ANSI_ESCAPE_PATTERN.sub("", get_text_after_truncation(output))):
        values_by_name[name] = (values_by_name.get(name, {}) if label else {}) | {label: value}
    unambiguous_values = {
        name: min(values.values()) for name, values in values_by_name.items() if len(set(values.values())) == 1
    }
    return {
        f"{name}[{unit}]" if unit else name: value
        for name, (value, unit) in unambiguous_values.items()
        if math.isfinite(value)
    }


def split_metric_key(key: str) -> tuple[str, str]:
    """Return the name and the unit, which may be empty, in a key from `parse_metrics`."""
    name, _, unit = key.removesuffix("]").partition("[")
    return name, unit


def convert_value(value: float, unit: str, target_unit: str) -> float | None:
    """Return `value` in `target_unit`, or None if only one of the units is empty or they measure different things."""
    if unit == target_unit:
        return value
    if not (unit and target_unit) or UNITS[unit][0] != UNITS[target_unit][0]:
        return None
    return value * UNITS[unit][1] / UNITS[target_unit][1]


def _parse_readings(output: str) -> Iterator[tuple[str, str, Quantity]]:
    """Yield (name, label, value) for each metric in `output`, in order."""
    decoder = json.JSONDecoder(parse_int=float)
    offset = 0
    failure_count = 0
    for match in _JSON_OBJECT_START_PATTERN.finditer(output):
        if match.start(1) < offset:
            continue
        try:
            json_object, end = decoder.raw_decode(output, match.start(1))
            readings = list(_parse_json_readings(json_object))
        except ValueError, RecursionError:
            failure_count += 1
            if failure_count == 100:  # Each failure costs a pass over the output; the rest is read as pairs.
                break
            continue
        yield from _parse_text_readings(output[offset : match.start(1)])
        yield from readings
        offset = end
    yield from _parse_text_readings(output[offset:])


def _parse_json_readings(json_object: dict[str, object], prefix: str = "") -> Iterator[tuple[str, str, Quantity]]:
    for key, value in json_object.items():
        if isinstance(value, dict):
            yield from _parse_json_readings(value, f"{prefix}{key}.")
        elif re.fullmatch(METRIC_NAME_REGEX, prefix + key):
            yield prefix + key, "", _parse_quantity(str(value))


def _parse_text_readings(text: str) -> Iterator[tuple[str, str, Quantity]]:
    """Yield (name, label, value) for each `name=value` or `name: value` in `text`.

    `best acc` is a different metric and is skipped. `best val acc` is ambiguous and yields NaN.
    """
    for pair in _PAIR_PATTERN.finditer(text):
        preceding_text = _LABEL_BOUNDARY_PATTERN.split(text[max(pair.start() - 100, 0) : pair.start()])[-1].lower()
        words = _WORD_PATTERN.findall(preceding_text)
        label = (
            words[-1]
            if words and preceding_text.rstrip().endswith(words[-1]) and words[-1] not in _NON_LABEL_WORDS
            else ""
        )
        if _REFERENCE_WORDS.isdisjoint(words):
            yield pair[1], label, _parse_quantity(pair[2])
        elif len(words) > 1:
            yield pair[1], "reference", (math.nan, "")


def _parse_quantity(text: str) -> Quantity:
    """Return the number and unit in `text`, or NaN if it is ambiguous: "5,200" must not be read as 5."""
    if _GROUPED_NUMBER_PATTERN.fullmatch(text.partition(" ")[0].rstrip(",.")):
        text = text.replace(",", "")
    match = _VALUE_PATTERN.fullmatch(text)
    return (float(match[1]), match[2] or "") if match else (math.nan, "")
