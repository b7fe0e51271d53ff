"""Reading an experiment file: its TOML, the overrides, and a plain message for each mistake."""

import difflib
import io
import re
import reprlib
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import (
    ValidationError,
)

from gnopt.cli.experiment import Experiment, FactorizationExperiment
from gnopt.errors import InputError
from gnopt.text.dialect import Section

MOST_BYTES = 1_000_000
"""The size of an experiment file: room for the names of tens of thousands of columns."""

MOST_NESTING = 16
"""Levels of lists, tables or dotted keys. No setting has more than four."""

# The TOML parser takes time and memory that are quadratic in the parts of one dotted key.
_KEY_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
_DEEP_KEY = re.compile(
    rf"(?:^|[\[{{,])[ \t]*+{_KEY_PART}(?:[ \t]*+\.[ \t]*+{_KEY_PART}){{{MOST_NESTING}}}", re.M
)


def read_experiment(path: Path, overrides: Sequence[str]) -> Experiment | FactorizationExperiment:
    """The settings, with each ``key=value`` of ``overrides`` applied and paths made relative to the file."""
    with open(path, "rb") as file:
        content = file.read(MOST_BYTES + 1)
    if len(content) > MOST_BYTES:
        raise InputError(f"{path} is larger than the limit of {MOST_BYTES:,} bytes for an experiment file")
    try:
        # Text mode also accepts the line ends of any system.
        settings = _parsed(io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read(), str(path))
    except (UnicodeError, tomllib.TOMLDecodeError) as error:
        raise InputError(f"{path} is not TOML in UTF-8: {error}") from error
    for override in overrides:
        _override(settings, override)
    # A misspelt section counts too, so that the error suggests the right name.
    is_factorization = any(name.lower().startswith("factori") for name in settings)
    kind = FactorizationExperiment if is_factorization else Experiment
    try:
        return kind.model_validate(settings, context=path.parent)
    except ValidationError as error:
        # An unknown key comes first, since it is often a missing one misspelt.
        first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise InputError(f"{path}: {_explained(first, kind)}") from None


def _parsed(text: str, source: str) -> dict[str, Any]:
    """The content of a TOML text that is within the limit on nesting."""
    too_deep = InputError(f"{source} is nested past the limit of {MOST_NESTING} levels")
    if _DEEP_KEY.search(text):
        raise too_deep
    try:
        settings = tomllib.loads(text)
    except RecursionError:
        raise too_deep from None
    except tomllib.TOMLDecodeError:
        raise
    except ValueError as error:  # Python limits the digits of an integer.
        raise InputError(f"{source}: {error}") from None

    level: list[Any] = [settings]
    for _ in range(MOST_NESTING + 1):
        level = _one_level_down(level)
    if level:
        raise too_deep
    return settings


def _one_level_down(values: list[Any]) -> list[Any]:
    """The contents of the lists and tables among these values."""
    contents: list[Any] = []
    for value in values:
        if isinstance(value, list):
            contents += value
        elif isinstance(value, dict):
            contents += value.values()
    return contents


def _override(settings: dict[str, Any], override: str) -> None:
    """Apply one ``section.key=value`` to the settings."""
    key, equals, text = override.partition("=")
    if not equals:
        raise InputError(f"--set takes key=value, such as data.samples=1000, not {override!r}")
    *sections, name = key.strip().split(".")
    if len(sections) >= MOST_NESTING:
        raise InputError(f"a key of --set is nested past the limit of {MOST_NESTING} levels")
    for section in sections:
        settings = settings.setdefault(section, {})
        if not isinstance(settings, dict):
            raise InputError(f"--set {key}: {section} is not a section")

    # A bare word stays text, which the validation turns into a number where one is due.
    word = text.strip()
    if word and not word.startswith(("[", '"', "'")):
        settings[name] = word
        return
    try:
        settings[name] = _parsed(f"value = {text}", f"--set {key}")["value"]
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"--set {key}: {reprlib.repr(text)} is not a TOML value") from error


def _explained(problem: Any, kind: type[Section]) -> str:
    """One of pydantic's errors, in the words of the experiment file."""
    key = ".".join(str(part) for part in problem["loc"][:2])
    if problem["type"] == "missing":
        return f"the key {key} is missing"
    if problem["type"] == "value_error":
        return f"{key}: {problem['ctx']['error']}"
    if problem["type"] != "extra_forbidden":
        return f"{key} is {reprlib.repr(problem['input'])}, but {problem['msg'].removeprefix('Input ')}"

    in_section = problem["input"] if isinstance(problem["input"], dict) else {}
    if kind is FactorizationExperiment and "epochs" in (problem["loc"][-1], *in_section):
        return "a factorization has no epochs, since each step uses all the ratings; it has max_iterations"

    known = []
    for section, field in kind.model_fields.items():
        known.append(section)
        known += [f"{section}.{name}" for name in getattr(field.annotation, "model_fields", [])]
    last_part = key.lower().split(".")[-1]
    in_other_sections = [name for name in known if name.split(".")[-1] == last_part]
    close = in_other_sections or difflib.get_close_matches(key.lower(), known, n=1)
    if close:
        return f"unknown key {key}; did you mean {close[0]}?"
    return f"unknown key {key}"
