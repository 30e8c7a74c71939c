"""Reports as GitHub Actions workflow commands, which annotate a run."""

from collections.abc import Iterator

from onnxfix.report import wording
from onnxfix.report.report import Report


def annotations(report: Report) -> Iterator[str]:
    for finding in report.remaining:
        level = "error" if finding.blocking else "notice" if finding.effect == "hint" else "warning"
        facts = [f"{name}: {text}" for name, text in wording.facts(finding, report.command)]
        yield _command(level, report.source, f"onnxfix: {finding.kind}", [finding.message, *facts])
    if report.verification and not report.verification.passed:
        level = "error" if report.verification.verdict == "failed" or report.verification_required else "warning"
        lines = [text for _, text in wording.verification_lines(report.verification)]
        yield _command(level, report.source, "onnxfix: verification", lines)
    if report.error is not None:
        yield _command("error", report.source, "onnxfix", [report.error])
    yield f"onnxfix: {wording.printable(report.source)}: {report.outcome}"


def _command(level: str, file: str, title: str, lines: list[str]) -> str:
    def escaped(text: str, also: str = "") -> str:
        return "".join(f"%{ord(char):02X}" if char in f"%{also}" else char for char in wording.printable(text))

    return f"::{level} file={escaped(file, ':,')},title={escaped(title, ':,')}::{'%0A'.join(map(escaped, lines))}"
