"""Our columns from a table's own, by nested paths, lists to spread over rows, and maps of values.

| written | reads |
| --- | --- |
| `meta.worker`, `replies[0]` | a field of an object; an element of a list |
| `votes[].worker` | a row for each element; several lists are read side by side |
| `first+second` | a row for each path; several such columns are read side by side |
| `'Rate this.'` | that text |
| `verdict:good=1|bad=0|*=skip` | a map of values; `skip` leaves the row out, and counts it |
| `strength:-3..3` | a scale, as a share that falls from 1 at its first number to 0 at its second |
"""

import math
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from hetrlhf.errors import InputError
from hetrlhf.feedback.io import cells
from hetrlhf.feedback.io.tables import Coded, Table, column_name, missing_column

Path = tuple[Any, ...]
"""A column's name, and then field names, list indices and `EACH`."""
EACH = ...
_STEP = re.compile(r"\[(-?\d*)\]|\.([^.\[]+)")
_SCALE = re.compile(r"([-+]?\d+(?:\.\d+)?)\.\.([-+]?\d+(?:\.\d+)?)")
_SKIP = object()


class Stated(float):
    """A number whose meaning a map of values has settled."""


def mapped(table: Table, columns: Mapping[str, str], kept: Collection[str]) -> Table:
    """The table with `columns`, and those of its `kept` columns that they do not use."""
    paths = {ours: [_path(table, each) for each in _parts(table, spec)[0]] for ours, spec in columns.items()}
    used = {path[0] for own in paths.values() for path in own if len(path) == 1}
    paths = {name: [(name,)] for name in table.columns if name in kept and name not in used} | paths
    count = max(map(len, paths.values()), default=1)
    if uneven := [ours for ours, own in paths.items() if len(own) not in (1, count)]:
        raise InputError(f"columns: '{uneven[0]}' must join 1 or {count} paths with +, as the others do")
    if count > 1:
        table = replace(table, columns={name: Coded.of(column) for name, column in table.columns.items()})
    parts = [
        followed(table, {ours: own[at % len(own)] for ours, own in paths.items()}) for at in range(count)
    ]
    maps = {ours: _meanings(values) for ours, spec in columns.items() if (values := _parts(table, spec)[1])}
    if len(offered := paths.get("response", ())) > 1:
        parts = _offered(parts, [column_name(path[-1]) for path in offered], "picked" not in maps)
    table = _stacked(parts, table) if count > 1 else parts[0]
    for ours, parse in maps.items():
        meant = cells.convert(table, ours, parse)
        table = replace(table, columns=table.columns | {ours: meant})
        table = table.without(meant.array(lambda value: value is _SKIP), f"their '{ours}' is one to skip")
    return table


def present(table: Table, columns: Mapping[str, str]) -> dict[str, str]:
    """`columns` without the paths that the table lacks, nor those that are read side by side with them."""
    parts = {ours: _parts(table, spec) for ours, spec in columns.items()}
    found = {ours: [_root(table, each) is not None for each in own] for ours, (own, _) in parts.items()}
    whole = [all(together) for together in zip(*(own for own in found.values() if len(own) > 1), strict=True)]
    kept = {}
    for ours, (own, values) in parts.items():
        marks = whole if len(own) > 1 else found[ours]
        if joined := "+".join(each for each, there in zip(own, marks, strict=True) if there):
            kept[ours] = f"{joined}:{values}" if values else joined
    return kept


def followed(table: Table, paths: Mapping[str, Path]) -> Table:
    """A column for each path. Paths that begin alike share the work."""
    reached: dict[Path, Any] = {path[:1]: _start(table, path[0]) for path in paths.values()}
    depth = dict.fromkeys(paths, 1)
    while True:
        for ours, path in paths.items():
            while (at := depth[ours]) < len(path) and path[at] is not EACH:
                if path[: at + 1] not in reached:
                    reached[path[: at + 1]] = _step(table, reached[path[:at]], path[: at + 1])
                depth[ours] += 1
        lists = {path[: depth[ours]]: None for ours, path in paths.items() if depth[ours] < len(path)}
        ended = {path: reached[path] for ours, path in paths.items() if depth[ours] == len(path)}
        if not lists:
            return replace(table, columns={ours: reached[path] for ours, path in paths.items()})
        elements, rows = _spread(table, {path: reached[path] for path in lists})
        empty = np.bincount(rows, minlength=len(table)) == 0
        table = replace(table, columns={}).counting(empty.sum(), "they hold no judgment").take(rows)
        table = replace(table, spread=True)
        reached = {path: Coded.of(column).take(rows) for path, column in ended.items()} | elements
        depth = {ours: at + (at < len(paths[ours])) for ours, at in depth.items()}


def _parts(table: Table, spec: str) -> tuple[list[str], str]:
    """The paths and the map of values. A column's own name may hold any of the signs."""
    if column_name(spec) in table.columns or _is_text(spec):
        return [spec], ""
    paths, _, values = spec.partition(":")
    return [paths] if column_name(paths) in table.columns else paths.split("+"), values


def _is_text(written: str) -> bool:
    return re.fullmatch("'[^']*'", written) is not None


def _root(table: Table, written: str) -> int | None:
    """Where the column's name ends."""
    ends = [len(written), *(found.start() for found in re.finditer(r"[.\[]", written))]
    known = (end for end in ends if column_name(written[:end]) in table.columns)
    return len(written) if _is_text(written) else max(known, default=None)


def _path(table: Table, written: str) -> Path:
    end = _root(table, written := written.strip())
    if end is None or _STEP.sub("", written[end:]):
        raise missing_column(table, column_name(written))
    steps = (name or (int(index) if index else EACH) for index, name in _STEP.findall(written[end:]))
    return (written if _is_text(written) else column_name(written[:end]), *steps)


def _written(path: Path) -> str:
    steps = (f".{s}" if isinstance(s, str) else f"[{'' if s is EACH else s}]" for s in path[1:])
    return path[0] + "".join(steps)


def _start(table: Table, name: str) -> Any:
    return table.columns[name] if name in table.columns else Coded.constant(name[1:-1], len(table))


def _step(table: Table, column: Any, path: Path) -> list[Any]:
    step = path[-1]
    if isinstance(step, int):
        lists = cells.containers(table, _written(path[:-1]), column, list)
        return [each[step] if -len(each) <= step < len(each) else None for each in lists]
    objects = cells.containers(table, _written(path[:-1]), column, dict)
    if any(objects) and not any(step in each for each in objects):
        found = ", ".join(map(str, next(filter(None, objects))))
        raise table.error(0, f"'{_written(path[:-1])}' has no field '{step}' (found: {found:.200})")
    return [each.get(step) for each in objects]


def _spread(table: Table, columns: Mapping[Path, Any]) -> tuple[dict[Path, list[Any]], np.ndarray]:
    """The elements of lists of equal lengths, and the row that each came from."""
    lists = {path: cells.containers(table, _written(path), column, list) for path, column in columns.items()}
    sizes = np.array([np.fromiter(map(len, own), np.int64, len(table)) for own in lists.values()])
    names = " and ".join(f"'{_written(path)}'" for path in lists)
    table.refuse((sizes != sizes[0]).any(axis=0), f"{names} must be lists of the same length")
    elements = {(*path, EACH): list(chain.from_iterable(own)) for path, own in lists.items()}
    return elements, np.arange(len(table)).repeat(sizes[0])


def _offered(parts: list[Table], names: list[str], by_name: bool) -> list[Table]:
    """Of responses in several columns, the filled ones. `picked` names a column, or ends its name."""

    def named(cell: Any) -> str:
        label = "" if cells.is_blank(cell) else column_name(cells.identifier(cell))
        if label and not any(_ends(name, label) for name in names):
            raise ValueError(f"must name one of the columns {', '.join(names):.200}, not {cell!r:.60}")
        return label

    offered = []
    for part, name in zip(parts, names, strict=True):
        if (blank := Coded.of(part.columns["response"]).array(cells.is_blank)).any():
            part = part.select(~blank)
        if by_name and "picked" in part.columns:
            labels = cells.convert(part, "picked", named)
            picked = Coded([_ends(name, label) if label else None for label in labels.values], labels.codes)
            part = replace(part, columns=part.columns | {"picked": picked})
        offered.append(part)
    return offered


def _ends(name: str, label: str) -> bool:
    """`b` ends `reply_b`, and `1` ends `reply1`; neither ends `verb` or `reply11`."""
    boundary = r"(?<!\d)" if label[0].isdigit() else "(?<![a-z])"
    return re.search(f"{boundary}{re.escape(label)}$", name) is not None


def _stacked(parts: list[Table], source: Table) -> Table:
    """The rows of all parts, in the order of the source's."""
    numbers = np.concatenate([np.asarray(part.numbers, np.int64) for part in parts])
    columns = {name: Coded.joined([part.columns[name] for part in parts]) for name in parts[0].columns}
    left_out = sum((part.left_out - source.left_out for part in parts), source.left_out)
    whole = replace(source, columns=columns, numbers=numbers, left_out=left_out, spread=True)
    return whole.take(numbers.argsort(kind="stable"))


def _meanings(written: str) -> Callable[[Any], Any]:
    meanings: dict[Any, Any] = {}
    first = second = math.nan
    for entry in map(str.strip, written.split("|")):
        theirs, equals, ours = entry.rpartition("=")
        if (scale := _SCALE.fullmatch(entry)) and float(scale[1]) != float(scale[2]):
            first, second = float(scale[1]), float(scale[2])
        elif equals:
            meant = _key(ours)
            meant = Stated(meant) if isinstance(meant, float) else ours.strip()
            meanings[_key(theirs)] = _SKIP if meant == "skip" else meant
        else:
            raise InputError(f"columns: {entry!r} is neither THEIRS=OURS nor a scale such as -3..3")

    def parse(cell: Any) -> Any:
        if (key := _key(cell)) in meanings or key == "":
            return meanings.get(key)
        if isinstance(key, float) and 0 <= (share := (second - key) / (second - first)) <= 1:
            return Stated(share)
        if "*" not in meanings:
            raise ValueError(f"must be one of {written}, not {cell!r:.60}")
        return meanings["*"]

    return parse


def _key(cell: Any) -> str | float:
    """`+1`, `1.0` and the number 1 are one value, as are `True` and `true`."""
    try:
        number = cells.number(cell)
    except ValueError:
        number = math.nan
    return ("" if cells.is_blank(cell) else str(cell).strip().lower()) if math.isnan(number) else number
