"""Finds the user's package index in uv's and pip's settings, and ignores all their other settings.

All projects share the cache, so one project's overrides and constraints must not affect it. The index is passed to uv
in environment variables, since its address may hold a password, and other users can read a command line.
"""

import configparser
import contextlib
import os
import re
import sys
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import platformdirs

from onnxfix.errors import Unavailable

# These say how to reach an index, or where uv keeps things. None of them chooses a version.
_KEPT_VARIABLES = re.compile(
    r"UV_(INDEX_\w+_(USERNAME|PASSWORD)|INDEX_STRATEGY|KEYRING_PROVIDER|CREDENTIALS_DIR|NATIVE_TLS|SYSTEM_CERTS|OFFLINE"
    r"|HTTP_\w+|CONCURRENT_\w+|CACHE_DIR|NO_CACHE|PYTHON_(INSTALL_DIR|INSTALL_MIRROR|DOWNLOADS))"
)
_KEPT_KEYS = "index-strategy keyring-provider native-tls system-certs offline python-install-mirror python-downloads"
_TRUE = ("1", "true", "yes", "on")


@dataclass
class Index:
    """Settings are added from the highest precedence to the lowest."""

    defaults: list[str] = field(default_factory=list)  # only the first counts
    extras: list[str] = field(default_factory=list)
    links: list[str] = field(default_factory=list)
    trusted_hosts: list[str] = field(default_factory=list)
    links_only: bool | None = None
    settings: dict[str, str] = field(default_factory=dict)

    @property
    def arguments(self) -> list[str]:
        return ["--no-index"] if self.links_only else []

    @property
    def variables(self) -> dict[str, str]:
        """The whole environment for uv."""
        inherited = {
            name: value
            for name, value in os.environ.items()
            if _KEPT_VARIABLES.fullmatch(name) or not name.startswith(("UV_", "PYTHON", "VIRTUAL_ENV"))
        }
        found = {
            "UV_DEFAULT_INDEX": "".join(self.defaults[:1]),
            "UV_INDEX": " ".join(self.extras),
            "UV_FIND_LINKS": ",".join(self.links),
            "UV_INSECURE_HOST": " ".join(self.trusted_hosts),
        }
        fixed = {"UV_NO_CONFIG": "1", "UV_NO_WRAP": "1", "NO_COLOR": "1"}
        return self.settings | inherited | {name: value for name, value in found.items() if value} | fixed


def users_index() -> Index:
    """The index from uv's settings, with pip's settings added unless uv's name the main index."""
    variable = os.environ.get
    index = Index(
        defaults=list(filter(None, [variable("UV_DEFAULT_INDEX"), variable("UV_INDEX_URL")])),
        extras=f"{variable('UV_INDEX', '')} {variable('UV_EXTRA_INDEX_URL', '')}".split(),
        links=list(filter(None, variable("UV_FIND_LINKS", "").split(","))),
        trusted_hosts=variable("UV_INSECURE_HOST", "").split(),
    )
    for path in _uv_files():
        table = _uv_table(path) or {}
        try:
            for part in (table.get("pip", {}), table):
                _add_uv(index, part, path.parent)
        except (AttributeError, KeyError, TypeError):
            raise Unavailable(f"the index settings in {path} are not valid") from None
    if not index.defaults and not index.links_only:
        _add_pip(index, _pip_settings())
    return index


def _uv_files() -> Iterator[Path]:
    if chosen := os.environ.get("UV_CONFIG_FILE"):
        yield Path(chosen).absolute()
    elif os.environ.get("UV_NO_CONFIG", "").lower() not in _TRUE:
        nearby = (
            parent / name for parent in (Path.cwd(), *Path.cwd().parents) for name in ("uv.toml", "pyproject.toml")
        )
        if project := next((path for path in nearby if _uv_table(path) is not None), None):
            yield project
        if sys.platform == "win32":
            folders = [os.environ.get("APPDATA", ""), os.environ.get("PROGRAMDATA", "")]
        else:
            system = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")
            folders = [os.environ.get("XDG_CONFIG_HOME") or str(Path.home() / ".config"), *system, "/etc"]
        yield from (Path(folder, "uv", "uv.toml") for folder in folders if folder)


def _uv_table(path: Path) -> Any:
    try:
        content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        return content["tool"]["uv"] if path.name == "pyproject.toml" else content
    except (OSError, KeyError, TypeError):
        return None
    except ValueError as error:
        if path.name == "pyproject.toml":  # uv also ignores a pyproject.toml that it cannot parse
            return None
        cause = "UTF-8 text. Save it as UTF-8" if isinstance(error, UnicodeDecodeError) else "valid TOML"
        raise Unavailable(f"{path} is not {cause}") from None


def _add_uv(index: Index, table: dict[str, Any], base: Path) -> None:
    for entry in table.get("index", ()):
        address = _address(entry["url"], base)
        if entry.get("explicit"):  # it serves only the packages that the project ties to it
            continue
        if entry.get("format") == "flat":
            index.links.append(address)
            if entry.get("default") and not index.defaults:
                index.links_only = True
        else:  # the name finds the index's credentials
            named = f"{entry['name']}={address}" if "name" in entry else address
            (index.defaults if entry.get("default") else index.extras).append(named)
    if "index-url" in table:
        index.defaults.append(_address(table["index-url"], base))
    index.extras += [_address(given, base) for given in table.get("extra-index-url", ())]
    index.links += [_address(given, base) for given in table.get("find-links", ())]
    index.trusted_hosts += table.get("allow-insecure-host", ())
    if index.links_only is None:
        index.links_only = table.get("no-index")
    for key in table.keys() & _KEPT_KEYS.split():
        value = str(table[key]).lower() if isinstance(table[key], bool) else str(table[key])
        index.settings.setdefault(f"UV_{key.upper().replace('-', '_')}", value)


def _pip_settings() -> dict[str, str]:
    name = "pip.ini" if sys.platform == "win32" else "pip.conf"
    system = platformdirs.site_config_dir("pip", appauthor=False, multipath=True).split(os.pathsep)
    user = [Path.home() / ("pip" if sys.platform == "win32" else ".pip"), Path.home() / ".config" / "pip"]
    user.append(platformdirs.user_config_path("pip", appauthor=False, roaming=True))
    chosen = os.environ.get("PIP_CONFIG_FILE", "")
    folders: list[Path | str] = [*system, "/etc", *([] if Path(chosen).is_file() else user), sys.prefix]
    parser = configparser.RawConfigParser()
    for path in [] if chosen == os.devnull else [*(Path(folder, name) for folder in folders), Path(chosen)]:
        try:
            parser.read(path)
        except (configparser.Error, ValueError):  # their messages quote the line, which may hold a password
            raise Unavailable(f"{path} is not a valid pip configuration") from None
    pairs = [pair for section in ("global", "install") if section in parser for pair in parser.items(section)]
    pairs += [(name[4:], value) for name, value in os.environ.items() if name.startswith("PIP_")]
    return {key.lower().replace("_", "-"): value for key, value in pairs if value}


def _add_pip(index: Index, settings: dict[str, str]) -> None:
    def addresses(key: str) -> list[str]:
        return [_address(given, Path.cwd()) for given in settings.get(key, "").split()]

    extras, links = (list(filter(_may_exist, addresses(key))) for key in ("extra-index-url", "find-links"))
    if extras and not index.extras:  # pip looks in every index, while uv stops at the first that knows the name
        index.settings.setdefault("UV_INDEX_STRATEGY", "unsafe-best-match")
    index.defaults += addresses("index-url")
    index.extras += extras
    index.links += links
    index.trusted_hosts += settings.get("trusted-host", "").split()
    index.links_only = settings.get("no-index", "").lower() in _TRUE
    for key, variable in (("cert", "SSL_CERT_FILE"), ("client-cert", "SSL_CLIENT_CERT"), ("proxy", "ALL_PROXY")):
        if key in settings:
            index.settings[variable] = settings[key]


def _address(given: str, base: Path) -> str:
    return given if re.match(r"\w\w+:", given) else (base / os.path.expanduser(given)).as_uri()  # noqa: PTH111


def _may_exist(address: str) -> bool:
    """False for a local folder that is missing, which pip ignores but uv treats as an error."""
    from urllib.request import url2pathname  # slow to import

    with contextlib.suppress(OSError):
        return not address.startswith("file:") or Path(url2pathname(re.sub("^file:(//)?", "", address))).exists()
    return False
