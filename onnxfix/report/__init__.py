"""What a command found, as data and in each output format."""

from onnxfix.report.report import Report

__all__ = ["Report"]
