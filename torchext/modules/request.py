"""What a library asks its builder for. All of it is known without a compiler."""

import hashlib
import os
import platform
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from torchext.keys.values import hash_of
from torchext.modules.digests import digest_of
from torchext.modules.places import Places, is_own_name, shown
from torchext.redaction import redact_value
from torchext.store.entry import ANY, MODULES, kind_for
from torchext.store.module import Parts
from torchext.targets.installed import local_software

EDITION = 1
SEARCH_FLAG = re.compile(
    r"""(?<!\S)(-I|-L|-isystem|-iquote|-idirafter|-include)\s*("[^"]+"|'[^']+'|[^\s-]\S*)"""
)
_VARIABLES = """
    HIPCC_COMPILE_FLAGS_APPEND HIPCC_LINK_FLAGS_APPEND HIP_COMPILE_CXX_AS_HIP HIP_CLANG_HCC_COMPAT_MODE
    HCC_AMDGPU_TARGET CCC_OVERRIDE_OPTIONS
""".split()  # noqa: SIM905
_SEARCHED = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH")
_COMPILERS = ("CXX", "PYTORCH_NVCC")  # which one it is changes no key, but flags may follow its name


@dataclass(frozen=True)
class Request:
    builder: str
    name: str
    target: str  # a processor, or `ANY` where the code does not follow this GPU
    sources: Sequence[str] = ()  # files
    flags: Mapping[str, Sequence[object]] = field(default_factory=dict)  # and other settings, by their use
    texts: Mapping[str, str] = field(default_factory=dict)  # sources that are in no file yet, by a name
    folders: Sequence[str] = ()  # that it takes files from, besides those of the sources and the flags
    scripts: Sequence[str] = ()  # Python of this process that decides how it is built

    @property
    def shown(self) -> str:
        return redact_value("", self.name)

    @property
    def label(self) -> str:
        return f"the module {self.shown}" + f" for {self.target}" * (self.target != ANY)

    @property
    def kind(self) -> str:
        return kind_for(MODULES, self.target)

    @cached_property
    def family(self) -> str:
        """How the keys of all modules of this name begin."""
        return hash_of([self.builder, self.name])[:16]

    @cached_property
    def prefix(self) -> str:
        """The rest of a key stands for the files that its build read."""
        return self.family + hash_of([EDITION, self.target, self._parts])[:24]

    @cached_property
    def parts(self) -> Parts:
        """As they may be stored and shown."""
        flags = {use: " ".join(map(_withheld, text.split())) for use, text in self._parts["flags"].items()}
        return {**self._parts, "flags": flags}

    @cached_property
    def places(self) -> Places:
        searched = [
            os.path.dirname(path) if flag == "-include" else path
            for text in self._flags.values()
            for flag, quoted in SEARCH_FLAG.findall(text)
            if os.path.isabs(path := quoted.strip("'\""))
        ]
        return Places(
            [*self.folders, *(os.path.dirname(os.path.abspath(s)) for s in self.sources), *searched]
        )

    @cached_property
    def _flags(self) -> dict[str, str]:
        flags = {use: " ".join(map(str, words)) for use, words in self.flags.items()}
        flags |= {name: os.environ.get(name, "") for name in _VARIABLES}
        flags |= {name: _after_the_program(os.environ.get(name, "")) for name in _COMPILERS}
        flags |= {name: _as_flags(os.environ.get(name, "").split(os.pathsep)) for name in _SEARCHED}
        return {use: text for use, text in flags.items() if text}

    @cached_property
    def _parts(self) -> Parts:
        def portable(flag: re.Match[str]) -> str:
            path = flag[2].strip("'\"")
            return flag[1] + (self.places.name(os.path.abspath(path)) if os.path.isabs(path) else path)

        software, names = local_software(), (self.places.name(os.path.abspath(each)) for each in self.sources)
        builds = {"torch": software.torch, "Python": software.python, "HIP": software.hip}
        if any(re.search(r"-m(arch|cpu)=native", text) for text in self._flags.values()):
            builds["the CPU"] = _cpu()
        texts = {name: hashlib.sha256(ascii(text).encode()).hexdigest() for name, text in self.texts.items()}
        files = {name: digest_of(path) for name, path in zip(names, self.sources, strict=True)}
        flags = {use: SEARCH_FLAG.sub(portable, text) for use, text in self._flags.items()}
        folders = (self.places.name(os.path.abspath(each)) for each in self.folders)
        if of_the_system := " ".join(f"-I{name}" for name in folders if not is_own_name(name)):
            flags["folders"] = of_the_system
        return {
            "builds": builds,
            "flags": flags,
            "sources": {name: f"#{digest}" for name, digest in (files | texts).items()},
        }


def _withheld(flag: str) -> str:
    if searched := SEARCH_FLAG.fullmatch(flag):
        return searched[1] + shown(searched[2])
    macro = re.fullmatch(r"(-[DU]([A-Za-z_]\w*)=?)(.*)", flag)
    return macro[1] + redact_value(macro[2], macro[3]) if macro else redact_value("", flag)


def _after_the_program(command: str) -> str:
    return "".join(re.findall(r"\s-.*", command)).strip()


def _as_flags(folders: Iterable[str]) -> str:
    return " ".join(f"-I{os.path.abspath(each)}" for each in folders if each)


def _cpu() -> str:
    features = re.findall(r"(?m)^(?:flags|Features).*", Path("/proc/cpuinfo").read_text("utf-8"))
    return f"#{hash_of([platform.machine(), features[:1]])}"
