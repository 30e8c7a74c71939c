"""Finds a user's passes: given as objects, named as modules, or installed under an entry point."""

import contextlib
import importlib
import runpy
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnxfix.errors import OnnxfixError, Unsupported, users_pass_raised
from onnxfix.options import RepairOptions, names_in, plugin_modules
from onnxfix.passes import built_in
from onnxfix.rewrite import Context, Defect, ModelPass, Pass
from onnxfix.rewrite.catalog import Catalog
from onnxfix.rewrite.onnxscript_rules import as_passes, is_rule


def catalog_for(options: RepairOptions) -> Catalog:
    return built_in().extended(_users_passes(options)).without(names_in(options.skip))


def _users_passes(options: RepairOptions) -> list[Pass | ModelPass]:
    passes = (found for given in (*options.passes, *plugged_in(options)) for found in as_passes(given))
    return [_with_named_errors(one) if isinstance(one, ModelPass) and not options.debug else one for one in passes]


def _with_named_errors(model_pass: ModelPass) -> ModelPass:
    """Make an exception in a user's model pass or rule stop the repair, with a message that names the pass.

    Such a pass edits the model itself, and may have left it half edited. A node pass only drafts a replacement, so the
    legalizer carries on after its exceptions.
    """

    @contextlib.contextmanager
    def naming_the_pass(*expected: type[Exception]) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if isinstance(error, (MemoryError, *expected)):
                raise
            raise OnnxfixError(f"{users_pass_raised(model_pass.name, error)}. --debug shows the traceback") from error

    def find(context: Context) -> Iterator[Defect]:
        with naming_the_pass():
            for defect in model_pass.find(context):
                yield replace(defect, mend=naming_the_pass(Unsupported)(defect.mend)) if defect.mend else defect

    return replace(model_pass, find=find)


def plugged_in(options: RepairOptions) -> list[Any]:
    return [found for module in plugin_modules(options) for found in _defined_in(module)]


def _defined_in(module: str) -> list[Any]:
    """The passes and rules in a plugin: a `.py` file, or a module that is installed or in the current folder."""
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    try:
        members = runpy.run_path(module) if module.endswith(".py") else vars(importlib.import_module(module))
    except Exception as error:  # whatever the user's code raises
        raise OnnxfixError(f"cannot load the plugin {module}: {error!r}") from error
    found = [member for member in members.values() if isinstance(member, Pass | ModelPass) or is_rule(member)]
    if not found:
        raise OnnxfixError(f"the plugin {module} defines neither an onnxfix.Pass nor an onnxscript RewriteRule")
    return found
