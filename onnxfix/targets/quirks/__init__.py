"""Known quirks of releases, by operator."""

from onnxfix.targets.quirks import fused, layout, quantized, sampling, standard, windows
from onnxfix.targets.quirks.quirk import Quirk

QUIRKS: dict[str, list[Quirk]] = {}
for _quirk in (*standard.QUIRKS, *windows.QUIRKS, *sampling.QUIRKS, *fused.QUIRKS, *quantized.QUIRKS, *layout.QUIRKS):
    for _op in _quirk.ops.split():
        QUIRKS.setdefault(_op, []).append(_quirk)
