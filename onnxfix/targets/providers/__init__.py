"""One folder for each provider, whose `PROVIDER` is found by itself."""

import importlib
import pkgutil

from onnxfix.targets.provider import Provider

_FOLDERS = (importlib.import_module(found.name) for found in pkgutil.iter_modules(__path__, f"{__name__}."))
PROVIDERS: dict[str, Provider] = {folder.PROVIDER.name: folder.PROVIDER for folder in _FOLDERS}
