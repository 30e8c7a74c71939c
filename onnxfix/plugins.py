"""Finds a user's passes: given as objects, named as modules, or installed under an entry point."""

import importlib
import runpy
import sys
from pathlib import Path
from typing import Any

from onnxfix.errors import OnnxfixError
from onnxfix.options import RepairOptions, names_in, plugin_modules
from onnxfix.passes import built_in
from onnxfix.rewrite import ModelPass, Pass
from onnxfix.rewrite.catalog import Catalog
from onnxfix.rewrite.onnxscript_rules import as_passes, is_rule


def catalog_for(options: RepairOptions) -> Catalog:
    return built_in().extended(users_passes(options)).without(names_in(options.skip))


def users_passes(options: RepairOptions) -> list[Pass | ModelPass]:
    return [found for given in (*options.passes, *plugged_in(options)) for found in as_passes(given)]


def plugged_in(options: RepairOptions) -> list[Any]:
    return [found for module in plugin_modules(options) for found in _defined_in(module)]


def _defined_in(module: str) -> list[Any]:
    """A file's path, or the name of a module that is installed or lies in the current folder."""
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    try:
        members = runpy.run_path(module) if module.endswith(".py") else vars(importlib.import_module(module))
    except Exception as error:  # whatever the user's code raises
        raise OnnxfixError(f"cannot load the plugin {module}: {error!r}") from error
    found = [member for member in members.values() if isinstance(member, Pass) or is_rule(member)]
    if not found:
        raise OnnxfixError(f"the plugin {module} defines neither an onnxfix.Pass nor an onnxscript RewriteRule")
    return found
