"""On SQLite a set of keys is a JSON array.

Two kinds of value don't survive that, and any column may hold them, whatever its declared type.
Bytes go as an object. Text with a NUL, where SQLite's JSON would end it, goes as an array of one.
"""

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
        return {self.name: encode(list(map(_wrap_text, keys))) if r"\u0000" in text else text}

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


def _wrap_text(key: Key) -> object:
    if isinstance(key, tuple):
        return list(map(_wrap_text, key))
    return [key] if isinstance(key, str) else key


def unwrap_text(array: str) -> str:
    """SQL calls this as `looper_text`."""
    return str(json.loads(array)[0])


def _from_json(path: str) -> str:
    kind, value = "type", "value"
    if path != "$":
        kind, value = f"json_type(value, '{path}')", f"json_extract(value, '{path}')"
    blob = f"looper_unhex(json_extract(value, '{path}.hex'))"
    return (
        f"CASE {kind} WHEN 'object' THEN {blob} WHEN 'array' THEN looper_text({value}) "
        f"ELSE {value} END"
    )
