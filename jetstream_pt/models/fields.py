"""Typed, bounded access to the fields of a model's JSON configuration."""

import reprlib
from collections.abc import Mapping
from typing import Any

from jetstream_pt.errors import ConfigError

MAX_SIZE = 1 << 24  # Far above any real width or vocabulary.


class Fields:
    """A null field counts as absent. Errors name the file and the field."""

    def __init__(self, values: Mapping[str, Any], where: str) -> None:
        self.values = values
        self.where = where

    def error(self, message: str) -> ConfigError:
        return ConfigError(f"{self.where}: {message}")

    def has(self, name: str) -> bool:
        return self.values.get(name) is not None

    def count(self, name: str, default: int | None = None, *, low: int = 1, high: int = MAX_SIZE) -> int:
        value = self._get(name, default, (int, float), "a whole number")
        if not low <= value <= high or value != int(value):
            raise self.error(f"{name} must be a whole number from {low} to {high}, not {value}")
        return int(value)

    def number(self, name: str, default: float | None = None) -> float:
        value = self._get(name, default, (int, float), "a number")
        if not 0 < value < 1e30:
            raise self.error(f"{name} must be positive and finite, not {value}")
        return float(value)

    def flag(self, name: str, default: bool = False) -> bool:
        return self._get(name, default, (bool,), "true or false")

    def text(self, name: str, default: str | None = None) -> str:
        return self._get(name, default, (str,), "a string")

    def items(self, name: str) -> list[Any]:
        return self._get(name, [], (list,), "a list")

    def section(self, name: str) -> "Fields":
        return Fields(self._get(name, {}, (dict,), "an object"), f"{self.where}: {name}")

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Fields":
        """Defaults fill only missing names: an explicit null switches a feature off."""
        return Fields({**defaults, **self.values}, self.where)

    def _get(self, name: str, default: Any, types: tuple[type, ...], wanted: str) -> Any:
        value = self.values.get(name)
        if value is None:
            if default is None:
                raise self.error(f"{name} is missing")
            return default
        if type(value) not in types:
            raise self.error(f"{name} must be {wanted}, not {reprlib.repr(value)}")
        return value
