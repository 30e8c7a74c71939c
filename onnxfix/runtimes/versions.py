"""Version numbers, and the releases that targets and problems are sets of."""

import itertools
import re
from collections.abc import Iterable
from typing import NamedTuple


class Version(NamedTuple):
    """The patch number is left out, since a runtime's tables are for all patches of a version."""

    major: int
    minor: int = 0

    @classmethod
    def parse(cls, text: str) -> "Version":
        """Parse the first two numbers in the text. Text without any counts as the newest version."""
        numbers = [int(digits) for digits in re.findall(r"[0-9]{1,9}", text)[:2]]
        return cls(*numbers) if numbers else NEWEST

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"


UNVERSIONED, NEWEST = Version(0, 0), Version(10**9, 0)


class Release(NamedTuple):
    """One runtime in one version, such as `cuda@1.17`."""

    runtime: str
    version: Version

    @classmethod
    def parse(cls, name: str) -> "Release":
        runtime, _, version = name.partition("@")
        return cls(runtime, Version.parse(version) if version else UNVERSIONED)

    def __str__(self) -> str:
        return self.runtime if self.version == UNVERSIONED else f"{self.runtime}@{self.version}"


def spans(releases: Iterable[Release]) -> list[str]:
    """Format releases with consecutive versions as ranges: `["cpu 1.16-1.20", "cuda 1.17"]`."""

    def run_of(numbered: tuple[int, Release]) -> object:
        index, (runtime, version) = numbered
        return runtime, version.major, version.minor - index

    found = []
    for _, run in itertools.groupby(enumerate(sorted(releases)), run_of):
        first, *rest = (release for _, release in run)
        found.append(str(first).replace("@", " ") + (f"-{rest[-1].version}" if rest else ""))
    return found
