"""Finds a wheel on the project's release page, in an index, or in a folder."""

import os
import urllib.parse
from dataclasses import dataclass
from html.parser import HTMLParser
from pathlib import Path

from torchext.errors import UsageError
from torchext.redaction import redact
from torchext.wheels.catalog import Package
from torchext.wheels.interpreter import Interpreter
from torchext.wheels.matching import RELEASES, is_wheel_of, misfit, preference, release_urls
from torchext.wheels.web import Absent, fetch, follow

_LONGEST_PAGE = 64 << 20


@dataclass(frozen=True)
class Resolution:
    wheel: str | Path | None  # a URL or a file; None if it is known to be absent
    rejected: dict[str, str]  # each other candidate, with the reason


def filename_of(wheel: str | Path) -> str:
    path = wheel if isinstance(wheel, Path) else urllib.parse.unquote(urllib.parse.urlsplit(wheel).path)
    return os.path.basename(path)


def from_releases(
    package: Package, interpreter: Interpreter, seconds: float, host: str = RELEASES
) -> Resolution:
    rejected: dict[str, str] = {}
    for url in release_urls(package, interpreter, host):
        try:
            with fetch(url, seconds):  # GET, left unread: mirrors and signed redirects may refuse HEAD
                return Resolution(url, rejected)
        except Absent:
            rejected[url] = "not published"
    return Resolution(None, rejected)


def from_index(package: Package, interpreter: Interpreter, seconds: float, index: str) -> Resolution:
    """`index` is a folder, a package index, or one page of links."""
    remote = index.lower().startswith(("http://", "https://"))
    listed = _list_page(package, index, seconds) if remote else _list_folder(package, index)
    wheels = {name: wheel for wheel in listed if is_wheel_of(name := filename_of(wheel), package)}
    reasons = {name: misfit(name, interpreter) for name in sorted(wheels)}
    fitting = [name for name, reason in reasons.items() if reason is None]
    best = max(fitting, key=lambda name: preference(name, interpreter), default=None)
    rejected = {name: reason or "another fits better" for name, reason in reasons.items() if name != best}
    return Resolution(wheels[best] if best else None, rejected)


def _list_folder(package: Package, index: str) -> list[str | Path]:
    path = urllib.parse.unquote(index.removeprefix("file://")) if index.startswith("file://") else index
    folder = Path(os.path.abspath(os.path.expanduser(path)))
    if not folder.is_dir():
        raise UsageError(f"{redact(index)} is neither a folder nor an HTTP address", hint="check --index")
    folders = [each for each in (folder, folder / package.name) if each.is_dir()]
    return [file for each in folders for file in each.iterdir()]


def _list_page(package: Package, index: str, seconds: float) -> list[str | Path]:
    try:
        parts = urllib.parse.urlsplit(index)
    except ValueError:
        raise UsageError(f"{redact(index)} is not a valid address", hint="check --index") from None
    project = parts._replace(path=f"{parts.path.rstrip('/')}/{package.name}/").geturl()
    for url in (project, index):
        try:
            with fetch(url, seconds) as response:
                page = _Links()
                page.feed(next(response.iter_text(_LONGEST_PAGE), ""))
                links = (follow(link, response.url, index) for link in page.links)
                return [link for link in links if link.startswith(("http://", "https://"))]
        except Absent:
            continue
    raise UsageError(
        f"{redact(index)} has neither a page of its own nor one for {package.name}", hint="check --index"
    )


class _Links(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.links: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        named = dict(attrs)
        if tag == "a" and (link := named.get("href")) and "data-yanked" not in named:
            self.links.append(link)
