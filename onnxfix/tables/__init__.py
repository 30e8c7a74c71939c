"""The data that was read out of the runtimes."""

from onnxfix.tables.releases import (
    DATA,
    RELEASES,
    Kernel,
    Release,
    Table,
    newest_schema,
    plugin_table,
    releases_with,
    table,
)
from onnxfix.tables.schema import Parameter, Schema, Signature, short_type

__all__ = [
    "DATA",
    "RELEASES",
    "Kernel",
    "Parameter",
    "Release",
    "Schema",
    "Signature",
    "Table",
    "newest_schema",
    "plugin_table",
    "releases_with",
    "short_type",
    "table",
]
