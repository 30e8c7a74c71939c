"""Reports as JSON, in the format that `schema.json` defines, and back."""

import dataclasses
import types
import typing
from collections.abc import Sequence
from typing import Any

from onnxfix._version import __version__
from onnxfix.errors import OnnxfixError
from onnxfix.report.report import MET, Report, worst_exit_code
from onnxfix.verification.claims import CUDA

FORMAT_VERSION = 1
_CUDA_FIELDS = ("cuda_before", "cuda_after")
_HEADER = {"format_version": FORMAT_VERSION, "onnxfix": __version__}


def of_one(report: Report) -> dict[str, Any]:
    own = {option.name: _plain(getattr(report, option.name)) for option in dataclasses.fields(Report)}
    if report.verification:
        own["verification"] |= {name: _plain(getattr(report.verification, name)) for name in _CUDA_FIELDS}
    return {**_HEADER, "ok": report.ok, "exit_code": report.exit_code, **own}


def of_many(reports: Sequence[Report]) -> dict[str, Any]:
    code = worst_exit_code(reports)
    return {**_HEADER, "ok": code == MET, "exit_code": code, "models": [of_one(report) for report in reports]}


def to_report(content: dict[str, Any]) -> Report:
    if content.get("format_version") != FORMAT_VERSION:
        raise OnnxfixError(
            f"this onnxfix reads reports of format {FORMAT_VERSION}, not {content.get('format_version')}"
        )
    if (verification := content.get("verification")) and "devices" not in verification:  # an older report
        before, after = map(verification.get, _CUDA_FIELDS)
        devices = [{"runtime": CUDA, "before": before, "after": after}] if after else []
        content = content | {"verification": verification | {"devices": devices}}
    report: Report = _typed(content, Report)
    return report


def _plain(item: Any) -> Any:
    if dataclasses.is_dataclass(item):
        return {option.name: _plain(getattr(item, option.name)) for option in dataclasses.fields(item)}
    if isinstance(item, dict):
        return {key: _plain(value) for key, value in item.items()}
    return [_plain(part) for part in item] if isinstance(item, tuple) else item


def _typed(item: Any, kind: Any) -> Any:
    """Rebuild dataclasses and tuples from their annotations."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if item is None:
        return None
    if origin in (types.UnionType, typing.Union):
        return _typed(item, arguments[0])
    if origin is tuple:
        return tuple(_typed(part, arguments[0]) for part in item)
    if origin is dict:
        return {key: _typed(value, arguments[1]) for key, value in item.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return kind(**{f.name: _typed(item[f.name], f.type) for f in dataclasses.fields(kind) if f.name in item})
    return item
