"""On SQLite a set of keys is a JSON array.

Some values don't survive that, and any column may hold them, whatever its declared type. Bytes go
as an object. SQLite's JSON ends text at a NUL, and can't read Python's word for an infinite real.
So text and reals may go as an array of one string, which is JSON for Python to read.
"""

import itertools
import json
from collections.abc import Collection, Sequence

from looper.db.dialects.base.keys import Keys
from looper.db.types import Key, Params


class SQLiteKeys(Keys):
    def among(self, columns: Sequence[str]) -> str:
        paths = [f"$[{n}]" for n in range(len(columns))] if self.composite else ["$"]
        values = ", ".join(map(_from_json, paths))
        return f"({', '.join(columns)}) IN (SELECT {values} FROM json_each(:{self.name}))"

    def bind(self, keys: Collection[Key]) -> Params:
        text = encode(list(keys))
        parts = itertools.chain.from_iterable(keys) if self.composite else keys
        if r"\u0000" in text or float in set(map(type, parts)):
            text = encode(list(map(_wrap, keys)))
        return {self.name: text}

    def select(self, columns: Sequence[str]) -> str:
        # An expression has no declared type for `detect_types` to go by.
        return super().select([f"+{column}" for column in columns])


def are_plain(keys: Collection[Key]) -> bool:
    """Whether JSON holds them as they are."""
    kinds = set(map(type, keys))
    return kinds == {int} or (kinds == {str} and "\0" not in "".join(keys))


def _to_json(value: object) -> object:
    return {"hex": value.hex()} if isinstance(value, bytes | memoryview) else str(value)


encode = json.JSONEncoder(default=_to_json, ensure_ascii=False, check_circular=False).encode


def _wrap(key: Key) -> object:
    if isinstance(key, tuple):
        return list(map(_wrap, key))
    return [encode(key)] if isinstance(key, str | float) else key


def _from_json(path: str) -> str:
    kind, value = "type", "value"
    if path != "$":
        kind, value = f"json_type(value, '{path}')", f"json_extract(value, '{path}')"
    blob = f"looper_unhex(json_extract(value, '{path}.hex'))"
    wrapped = f"looper_loads(json_extract(value, '{path}[0]'))"
    return f"CASE {kind} WHEN 'object' THEN {blob} WHEN 'array' THEN {wrapped} ELSE {value} END"
