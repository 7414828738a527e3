"""Which strings may be stored and printed, and the digests that stand for all others.

Any string that a program was given can be a secret. So only words of its code, and of torch, stay in clear.
"""

import ast
import functools
import hashlib
import linecache
import re
import types
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

Text = str | bytes
QUOTED = re.compile(r"""(?<![\w'"])b?(?:'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*")""")  # as `repr` writes it
WITHHELD = re.compile(r"<text:[0-9a-f]{24}>")
_PLACE = re.compile(r"\b[LG]\[[^\]]*\](?:\[[^\]]*\]|\.\w+)+")  # where Dynamo found a value
_ATTRIBUTE = re.compile(r"(?<=\.)[^\W\d]\w*")
# What torch and Triton define as options, and the attributes through which Dynamo reaches a value.
_OPTIONS = """
    cpu cuda hip meta None none auto default of mean sum avg batchmean prod product max min amax amin
    tanh relu gelu silu swish sigmoid floor trunc constant reflect replicate circular zeros border reflection
    same valid nearest exact linear bilinear bicubic trilinear area left right forward backward ortho fro nuc
    ieee tf32 tf32x3 highest high medium bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64
    ATEN TRITON CPP CK Ck DEFAULT EXHAUSTIVE triton cpp
    recompute fallback_to_eager user_cache_hash user_visible_output_idxs original_output_strides
    _modules _parameters _buffers _data _base cell_contents data grad size stride storage_offset item
""".split()  # noqa: SIM905
SHORT = 7  # characters. To find a string that is no longer in some code may be chance.
_MOST_DIGITS = 5  # that may number a word, as in "layers.12.experts.127"
_LONGEST = 500  # of a string that is tried in pieces


def digest_of(text: Text) -> str:
    return f"<text:{hashlib.sha256(ascii(text).encode()).hexdigest()[:24]}>"


def digested(text: str) -> str:
    """Equal for two texts that differ only in which of their strings are withheld."""
    return QUOTED.sub(lambda quoted: digest_of(_unquoted(quoted[0])), text)


def without_digests(text: str) -> str:
    return WITHHELD.sub("<text>", text)


class Words:
    """The literals and names of `codes`, the names in their files, and `more`."""

    def __init__(self, codes: Iterable[types.CodeType] = (), more: Iterable[Any] = ()) -> None:
        self._codes, self._more = list(codes), more
        self._paths = {code.co_filename for code in self._codes}
        self._known: dict[Text, bool] = {}

    def __contains__(self, text: Text) -> bool:
        if text not in self._known:
            word = _decoded(text)
            self._known[text] = word in self._own or _is_made_of(word, self._with_names)
        return self._known[text]

    def is_in_source(self, text: Text) -> bool:
        """Anywhere in those files. That may be a token, so it is only for what cannot do with a digest."""
        word = _decoded(text)
        return (
            text in self
            or _is_made_of(word, self._with_literals)
            or any(word in each for each in self._with_literals)  # as by `name.removeprefix("decoder_")`
        )

    def withhold(self, text: str) -> str:
        """With a digest for each other string that `text` quotes, or that a place has as an attribute."""

        def quoted(found: re.Match[str]) -> str:
            is_variable = found.string.endswith(("L[", "G["), 0, found.start())
            return found[0] if is_variable or (value := _unquoted(found[0])) in self else digest_of(value)

        def attribute(found: re.Match[str]) -> str:
            return found[0] if found[0] in self else digest_of(found[0])

        return _PLACE.sub(lambda place: _ATTRIBUTE.sub(attribute, place[0]), QUOTED.sub(quoted, text))

    def shown(self, text: str) -> str:
        """For people. A short secret could be found from its digest."""
        return without_digests(self.withhold(text))

    @functools.cached_property
    def _own(self) -> set[str]:
        found = {*_OPTIONS, *(_decoded(each) for each in self._more if isinstance(each, Text))}
        for code in self._codes:
            literals = set(_literals(code))
            if "dynamo_resume" in code.co_name:  # Dynamo has written the arguments of open contexts into it
                literals &= _words_in_file(code.co_filename)[1]
            found.update(literals, _names(code))
        return found

    @functools.cached_property
    def _with_names(self) -> set[str]:
        return self._own.union(*(_words_in_file(path)[0] for path in self._paths))

    @functools.cached_property
    def _with_literals(self) -> set[str]:
        return self._with_names.union(*(_words_in_file(path)[1] for path in self._paths))


TORCHS = Words()  # for a setting, or where no code is at hand


def _is_made_of(text: str, words: set[str]) -> bool:
    """Whether it is some words, with punctuation and a small number or two between them."""
    if text in words or re.fullmatch(r"__[a-z_]+__", text):
        return True
    digits = {0: 0}  # the fewest that it takes to get to each position
    for start in range(len(text) if len(text) <= _LONGEST else 0):
        if start not in digits:
            continue
        steps = (
            [(start + 1, text[start].isdigit())] if text[start] < "\x7f" and not text[start].isalpha() else []
        )
        for end in (end for end in range(start + 1, len(text) + 1) if text[start:end] in words):
            # Any text can be spelt with short words, so those must stand alone.
            if end - start > 2 or not (text[start - 1 : start].isalpha() or text[end : end + 1].isalpha()):
                steps.append((end, any(map(str.isdigit, text[start:end]))))
        for end, cost in steps:
            digits[end] = min(digits[start] + cost, digits.get(end, len(text)))
    return digits.get(len(text), _LONGEST) <= _MOST_DIGITS


@functools.cache
def _words_in_file(path: str) -> tuple[frozenset[str], frozenset[str]]:
    """Its names, and its literals."""
    with suppress(SyntaxError, ValueError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        code = compile("".join(linecache.getlines(path)), path, "exec", dont_inherit=True)
        return frozenset(_names(code)), frozenset(_literals(code))
    return frozenset(), frozenset()


def _names(code: types.CodeType) -> Iterator[str]:
    yield from (code.co_name, *code.co_names, *code.co_varnames, *code.co_freevars, *code.co_cellvars)
    for each in code.co_consts:
        if isinstance(each, types.CodeType):
            yield from _names(each)


def _literals(value: Any) -> Iterator[str]:
    if isinstance(value, Text):
        yield _decoded(value)
    elif isinstance(value, types.CodeType | tuple | frozenset):
        for each in value.co_consts if isinstance(value, types.CodeType) else value:
            yield from _literals(each)


def _decoded(text: Text) -> str:
    return text if isinstance(text, str) else text.decode("latin-1")


def _unquoted(quoted: str) -> Text:
    if "\\" not in quoted and quoted[0] != "b":
        return quoted[1:-1]
    with suppress(SyntaxError, ValueError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.literal_eval(quoted)  # type: ignore[no-any-return]
    return quoted
