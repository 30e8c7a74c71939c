"""The data that was read out of ONNX Runtime's wheels. `generate.py` writes it."""

from onnxfix.runtimes.ort.tables.releases import (
    DATA,
    VERSIONS,
    Kernel,
    Table,
    newest_schema,
    plugin_table,
    table,
    versions_with,
)

__all__ = ["DATA", "VERSIONS", "Kernel", "Table", "newest_schema", "plugin_table", "table", "versions_with"]
