"""What the last line of a report tells the user to do."""

import re

from onnxfix.report.report import Report

_OPTION = re.compile(
    r"--allow-lossy|--inputs real\.npz"
    r"|--(?:freeze-shape|freeze-value|outputs) (?:'[^']*'|\S+=[\w.]+|(?<=outputs )[^\s;]+)"
)


def next_step(report: Report) -> str:
    verification = report.verification
    if report.outcome == "error":
        return ""
    if report.outcome == "mismatch":
        author = verification and verification.divergence and verification.divergence.author
        retry = f", or try again with --skip {author}" if author and report.command == "repair" else ""
        return f"Next, pass --save-repro DIR to get the part that differs{retry}."
    if report.outcome == "repairable":
        return "Next, run `onnxfix repair` with the same target."
    if report.outcome == "problems remain":
        return _for_problems(report)
    if report.command == "verify":
        return "" if verification and verification.passed else "Next, pass real --inputs."
    if verification is None:
        return (
            "Next, try it in the real runtime with --prove."
            if report.command == "check"
            else "Next, run `onnxfix verify`."
        )
    if not verification.passed:
        return "Next, check it on real data: pass --inputs, with the expected outputs if the original cannot run."
    if verification.ranges and not verification.given_inputs:
        return "Next, pass real --inputs: data that is larger than the generated inputs can overflow float16."
    worth = verification.worth or ""
    if worth.startswith("run in") and ";" not in worth and "emulation" not in worth:
        return "You can deploy it."
    return "Next, run it once where you deploy it."


def _for_problems(report: Report) -> str:
    wanted = [_OPTION.findall(one.reason or "") for one in report.remaining if one.blocking and not one.fix]
    options = list(dict.fromkeys(option for some in wanted for option in some))
    if not options:
        return 'Next, change the model where "why not" says, or choose another target.'
    text = " ".join(options)
    sizes = ", with your sizes in place of N" * bool(re.search(r"[=x]N\b", text))
    rest = "" if all(wanted) else ', and see "why not" for what then remains'
    cut = " That ends the model early, and leaves the rest to your own code." * ("--outputs" in text)
    return f"Next, repair it with {text}{sizes}{rest}.{cut}"
