"""Lets `engine tune` vary a kernel's tiles. A setting is a field of `Tiles`, and a choice is a whole tile as text."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, Self

from engine.plugin import Tunable
from engine_kernels.chip import Chip
from engine_kernels.tiles import SMALLEST_DOT, LatentTile, MatvecTile, Tiles

MANY_TOKENS = 4096
"""The number of tokens at which the largest tiles are timed."""

_SCALED = ("rows", "columns", "depth", "queries", "keys", "warps", "wide_warps", "programs_per_unit")
_ADDED = {"halves": "0", "waves_per_eu": "0", "narrows": "0", "sliced": "0", "wide_warps": "0", "fixed_max": "0"}
"""Fields that older tables lack, with the values at which their tiles were timed."""


class Tiled:
    """Makes a kernel tunable. Its constructor must take its spec, its layout if it has one, and a `Chip`."""

    _chip: Chip
    _unused_fields: tuple[str, ...] = ("halves",)
    """Those of its tiles that change nothing for this kernel, and are not worth timing."""

    def describe(self) -> str:
        raise NotImplementedError

    def _tiles_in_use(self) -> dict[str, int]:
        """For each setting, a number of tokens at which it is used."""
        raise NotImplementedError

    def _current_name(self, setting: str) -> str:
        """The setting to which a stored choice applies today."""
        return setting

    def tunables(self) -> list[Tunable]:
        return [Tunable(name, tokens, self._choices(name)) for name, tokens in self._tiles_in_use().items()]

    def _choices(self, name: str) -> tuple[str, ...]:
        tile = _get(self._chip.tiles, name)
        distinct = {self.describe(): ""}
        for changes in _neighbours(tile):
            if changes.keys() & self._unused_fields:
                continue
            values = dataclasses.asdict(tile) | changes
            choice = " ".join(f"{field}={int(value)}" for field, value in values.items())
            with contextlib.suppress(ValueError):
                distinct.setdefault(self.with_tuning({name: choice}).describe(), choice)
        return tuple(filter(None, distinct.values()))

    def with_tuning(self, choices: Mapping[str, str]) -> Self:
        tiles = self._chip.tiles
        try:
            for stored_name, choice in choices.items():
                name = self._current_name(stored_name)
                tile = _get(tiles, name)
                values = {field: value for field, value in _ADDED.items() if hasattr(tile, field)}
                values |= dict(word.split("=") for word in choice.split())
                changes = {field: type(getattr(tile, field))(int(value)) for field, value in values.items()}
                tiles = _put(tiles, name, dataclasses.replace(tile, **changes))
        except (AttributeError, IndexError, TypeError) as error:
            raise ValueError(f"there is no such setting: {error}") from None
        given = [getattr(self, name) for name in ("spec", "layout") if hasattr(self, name)]
        chip = dataclasses.replace(self._chip, tiles=tiles, untuned=self._chip.untuned or self._chip)
        return type(self)(*given, chip)  # type: ignore[call-arg]


def _get(tiles: Tiles, name: str) -> Any:
    field, _, index = name.partition(".")
    return getattr(tiles, field)[int(index)] if index else getattr(tiles, field)


def _put(tiles: Tiles, name: str, tile: Any) -> Tiles:
    field, _, index = name.partition(".")
    if index:
        tile = tuple(tile if place == int(index) else old for place, old in enumerate(getattr(tiles, field)))
    return dataclasses.replace(tiles, **{field: tile})


def _neighbours(tile: Any) -> Iterator[dict[str, Any]]:
    """The changes to try: a size doubled or halved, alone or with the warps; a stage more or less; a flag flipped."""
    values = dataclasses.asdict(tile)
    vector = isinstance(tile, MatvecTile)
    for field in (field for field in _SCALED if field in values):
        if isinstance(tile, LatentTile) and field == "queries":
            continue  # it says which models the tile is for
        size = field not in ("warps", "wide_warps", "programs_per_unit")
        for factor in (2, 0.5):
            if (value := int(values[field] * factor)) >= (SMALLEST_DOT if size and not vector else 1):
                yield {field: value}
                if field in ("columns", "queries") or (field == "rows" and not vector):
                    yield {field: value, "warps": int(tile.warps * factor)}
    yield from ({"stages": tile.stages + step} for step in (1, -1))
    if "waves_per_eu" in values:
        yield from ({"waves_per_eu": waves} for waves in (0, 2, 4))
    yield from ({field: not value} for field, value in values.items() if isinstance(value, bool))
