"""A ledger entry as one line of JSON, and back."""

import base64
import json
import math
from dataclasses import fields
from typing import Any

import numpy as np

from sweepgrad.ledger.entries import KINDS


def encode(entry: Any) -> str:
    """One line of strict JSON."""
    return json.dumps(_plain(entry), allow_nan=False, separators=(",", ":"))


def decode(line: str) -> Any:
    return json.loads(line, object_hook=_revive)


def _plain(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else {"$": "float", "text": str(value)}
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, np.ndarray):
        return {"$": "sketch", "float64": base64.b64encode(value.astype("<f8").tobytes()).decode()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {"$": "dict", "items": _plain(list(value.items()))}
    return {"$": type(value).__name__} | {f.name: _plain(getattr(value, f.name)) for f in fields(value)}


def _revive(value: dict[str, Any]) -> Any:
    kind = value.pop("$")
    if kind == "sketch":
        return np.frombuffer(base64.b64decode(value["float64"]), "<f8")
    if kind == "float":
        return float(value["text"])
    if kind == "dict":
        return dict(value["items"])
    known = KINDS[kind].__dataclass_fields__  # type: ignore[attr-defined]
    return KINDS[kind](**{name: item for name, item in value.items() if name in known})  # Format 1 had more fields.
