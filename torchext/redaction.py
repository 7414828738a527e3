"""Keeps secrets out of packs, plans, logs, errors and command lines.

What a user typed is shown only if it plainly is no secret: `redact_command` and `redact_value`.
A program's or a library's own message must stay readable, and loses only what looks like one: `redact`.
"""

import ast
import json
import os
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from itertools import pairwise
from urllib.parse import unquote

WITHHELD = "***"

_LIKE_A_URL = re.compile(r"(?P<scheme>.*?://|.*?\b(?:https?|s3|oci):/)(?P<rest>.*)", re.DOTALL)  # or mistyped
_URL_IN_TEXT = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://(?:[^\s/@]*@)?[^\s,]*")  # a password may hold commas
_CREDENTIALS = re.compile(r"(?:(.*)(@)(?!sha256:))?(.*)", re.DOTALL)  # a registry's digest follows an @ too
_SECRET_NAME = r"(?i:[\w-]*(?:token|secret|passw(?:or)?d|credentials?|apikey|[_-]key(?:_id)?))"

_LONGEST_WORD, _LONGEST_NAME = 4096, 80
_PIECE = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+")  # Qwen, 2, For, Causal, LM
_SYLLABLES = re.compile(r"(?i)(?=.*[aeiouy])(?!.*[^aeiouy]{5})[a-z]{3,}")
# Letters that seldom meet in a word.
_RARE = re.compile(
    r"(?=[jqz][^aeiou]|[^aeinrs][jqxz]|([bcdfgkpvwx])(?!\1)[bcdfgkmpvw]|h[^aeiouyt]|[iuy][iuyhw]|^[^aeious]s)"
)
_NAMED = re.compile(r"[-+~]{0,2}[A-Za-z_][\w.@/-]*=")  # an option, a variable, or an override of Hydra's
_OPTION = re.compile(r"--?[A-Za-z][\w.-]*")
_HARMLESS = re.compile(r"(?i)|true|false|yes|no|on|off|none|null|[01]|<[a-z_]+>")
_NUMBER = re.compile(r"[-+]?([0-9]{1,15}\.?|[0-9]{0,15}\.[0-9]{1,20})([eE][-+]?[0-9]{1,2})?")
_HEX_KEY = re.compile(r"(?i)(?:[0-9a-f]{4}-){3}|(?=[0-9]{0,11}[a-f])(?=[a-f]{0,11}[0-9])[0-9a-f]{12}")
_PIN = re.compile(r"[@#]sha256[:=][0-9a-f]{64}")
# These read a name as its words in lower case, such as "hf token".
_OF_A_SECRET = re.compile(
    r"secret|passw|passphrase|credential|webhook|\b(o?auth|authorization|bearer|cookies?|creds?)\b"
    r"|(token|(\b|api|access|private|wandb)key|(api|access) (keys|tokens)"
    r"|\b(pass|passcode|pwd?|pin|pat|otp|jwt|dsn|sas|sig|salt|login|license|headers?))"
    r"( (id|value|str|string|hex|[0-9]+))?$"
)
_OF_NO_SECRET = re.compile(
    r"\b(eos|bos|eot|eod|pad|padding|unk|sep|cls|mask|stop|start|end|special|image|video|audio|placeholder"
    r"|instance|class|max|min|num|new|per|first|last|next) token( id)?$"
    r"|\b(text|label|input|output|target|source|prompt|response|question|answer|content|messages?|chosen"
    r"|rejected|image|caption|audio|column|json|jsonl|data|dataset|split|sort|metric|state|cache|id) key$"
    r"|^(no|disable|skip) | (file|path|dir|type|method|mode|py|sh|json|ya?ml)$"
)


def redact_url(location: str) -> str:
    """Without its user, password and query. Where those are hard to tell apart, less is shown."""
    url = _LIKE_A_URL.fullmatch(location)
    if url is None:
        return location
    credentials, at, place = _split_credentials(url["rest"])
    if "?" in credentials:
        return f"{url['scheme']}***"
    place, question, _ = place.partition("?")
    return f"{url['scheme']}{'***@' if at else ''}{place}{'?***' if question else ''}"


def _split_credentials(rest: str) -> tuple[str, str, str]:
    credentials, at, place = _CREDENTIALS.findall(rest)[0]
    return credentials, at, place


def redact(text: str, url: str = "") -> str:
    """Without the secrets of its URLs, the value of a word like HF_TOKEN=..., or any spelling of `url`'s."""
    text = _URL_IN_TEXT.sub(lambda found: redact_url(found[0]), text.replace(url, redact_url(url)))
    rest = url.partition("://")[2]
    user, _, password = _split_credentials(rest)[0].partition(":")
    query = rest.partition("?")[2]
    values = [part.partition("=")[2] or part for part in query.split("&")]
    # Short values, such as dl=1, are no secret, and would match much else.
    secrets = {password, *(part for part in (user, query, *values) if len(part) >= 6)} - {""}
    for secret in sorted(secrets | set(map(unquote, secrets)), key=len, reverse=True):
        text = text.replace(secret, "***")
    return re.sub(rf"(?s)^({_SECRET_NAME})=.+", r"\1=***", text)


def redact_variable(name: str, value: str) -> str:
    return redact(f"{name}={value}").partition("=")[2]


def redact_command(words: list[str]) -> list[str]:
    """With `***` in place of each word, or each NAME=VALUE's value, that is not plainly no secret."""
    shown, name = [], ""
    for index, word in enumerate(words):
        is_option = _OPTION.fullmatch(word.partition("=")[0]) and (word[1] == "-" or not _is_secret(name))
        name = "" if is_option else name
        if re.match(r"-p[^\s.=]{3}", word):  # as mysql takes a password
            shown.append(f"-p{WITHHELD}")
        elif re.fullmatch(r"-[a-z]*c", name) and any(map(is_shell, words[max(index - 4, 0) : index])):
            shown.append(word if len(word) <= _LONGEST_WORD and _is_plain_script(word) else WITHHELD)
        else:
            shown.append(redact_value(name, word))
        if is_option:
            name = "" if "=" in word else word
        elif not (name.startswith("--") and _is_secret(name)):  # such an option may take several
            name = word if re.fullmatch(r"[\w.-]+:?", word) and _is_secret(word) else ""
    return shown


def redact_line(text: str) -> str:
    """As `redact_command`, for words that were typed as one text."""
    return " ".join(redact_command(text.split(" ")))


def redact_value(name: str, value: str) -> str:
    """The value of the option or the variable `name`, with `***` for whatever may be a secret."""
    if len(value) > _LONGEST_WORD:
        return WITHHELD
    kept = ""
    while not _is_secret(name) and (named := _NAMED.match(value)) and _is_plain_name(named[0]):
        kept, name, value = kept + named[0], named[0][:-1], value[named.end() :]
    if _is_plain(name, value):
        return kept + value
    place = redact_url(value)
    is_enough = _is_plain(name, place.replace(f"{WITHHELD}@", "").replace(f"?{WITHHELD}", ""))
    return kept + (place if is_enough else WITHHELD)


def secrets_in(words: list[str], variables: Mapping[str, str]) -> list[str]:
    """The keys and passwords that a program was given, to keep them out of what it prints. Longest first."""
    pairs = [*zip(words, redact_command(words), strict=True)]
    pairs += [(value, redact_value(name, value)) for name, value in variables.items() if _is_secret(name)]
    withheld = (text[len(shown.partition(WITHHELD)[0]) :] for text, shown in pairs if shown != text)
    found = {
        run
        for text in withheld
        for run in re.findall(r"[\w+/.-]{8,}", text)
        if run == text or redact_value("", run) != run
    }
    return sorted(found, key=len, reverse=True)


def _spaced(name: str) -> str:
    return " ".join(_PIECE.findall(name[-_LONGEST_NAME:])).lower()


def _is_secret(name: str) -> bool:
    return bool(_OF_A_SECRET.search(words := _spaced(name)) and not _OF_NO_SECRET.search(words))


def is_shell(word: str) -> bool:
    return os.path.basename(word) in ("sh", "ash", "bash", "dash", "ksh", "zsh")


def _is_plain(name: str, value: str) -> bool:
    if _HARMLESS.fullmatch(value) or ("/" in value and _exists(value)):
        return True
    if (variable := re.fullmatch(r"\$\{?([A-Z_]+)\}?", value)) and _is_secret(variable[1]):
        return _is_plain_name(variable[1])  # a shell reads the secret from there
    if _is_secret(name) or WITHHELD in value or (name in ("-u", "--user") and ":" in value):
        return False
    if name == "-p":  # a password, unless it is a port or a file
        return bool(re.fullmatch(r"[0-9]{1,5}(:[0-9]{1,5})?", value)) or _exists(value)
    if _exists(value) or (re.search(r"(revision|commit)$", name) and re.fullmatch(r"[0-9a-f]{7,40}", value)):
        return True
    if value.startswith(("{", "[", "(")) and "#" not in value:  # Python would skip a comment
        for parse in (json.loads, ast.literal_eval):
            with suppress(MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
                return _is_plain_data("", parse(value))
    if re.fullmatch(r"-\S+ .*|([0-9.]+ +/\S+ *)+", value):  # flags for another tool, or weighted paths
        return _is_plain_script(value)
    items = re.split(r", ?|[][(){}]" if value.endswith((")", "]", "}")) else r"[][,{}]", _PIN.sub("", value))
    return all(map(_is_plain_item, items))


def _is_plain_data(name: str, data: object) -> bool:
    if isinstance(data, dict) and not _is_secret(name):
        return all(_is_plain_name(str(key)) and _is_plain_data(str(key), data[key]) for key in data)
    if isinstance(data, list | tuple):
        words = [item for item in data if isinstance(item, str)]  # they may be a command's
        return redact_command(words) == words and all(_is_plain_data(name, item) for item in data)
    return redact_value(name, str(data)) == str(data)


def _is_plain_script(text: str) -> bool:
    lexer = shlex.shlex(text, posix=True, punctuation_chars=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    with suppress(ValueError, RecursionError):
        words = ["--then" if re.fullmatch(r"[();<>|&]+", word) else word for word in lexer]
        return redact_command(words) == words
    return False


def _is_plain_item(item: str) -> bool:
    """A number, a path, a URL, HOST:PORT, a name, or NAME= before one of those."""
    name, equals, value = item.partition("=")
    if equals and "/" not in name:
        return "=" not in value and _is_plain_name(name) and _is_plain(name, value)
    if _NUMBER.fullmatch(item):
        return True
    if re.match(r"(~|\.{0,2})/[^/]+/", item):  # a path may hold spaces and any script's letters
        return all(
            _is_plain_name(re.sub(r"[^\0-\x1f!-~]", "-", _yet_to_exist(path))) for path in item.split(":")
        )
    # Any other colon may be that of USER:PASSWORD.
    for before, after in pairwise(item.split(":")):
        is_number = re.match(r"(?i)(-?[0-9]{1,5}%?|true|false)?($|/)", after)
        is_in_file = before.endswith(".py") or ("/" in before and "://" not in item)  # or an image's tag
        if _is_secret(before) or not (is_number or is_in_file):
            return False
    return "@" not in item and _is_plain_name(_yet_to_exist(item).replace(":", "/"))


def _is_plain_name(text: str) -> bool:
    """Whether it reads as people name things, and not as a key that a machine drew."""
    if re.search(rf"[^/]{{{_LONGEST_NAME}}}|[^\w./@=+~*%$<|>-]", text, re.ASCII) or _HEX_KEY.search(text):
        return False
    surprise = 0
    for run in re.findall(r"[A-Za-z0-9]{5,}", text):
        pieces = _PIECE.findall(run)
        odd = [piece for piece in pieces if not _SYLLABLES.fullmatch(piece)]
        if re.search(r"[a-z][0-9]*[A-Z]|[A-Z][0-9]*[A-Z][a-z]", run):  # in mixed case, as most keys are
            surprise += sum(1 + len(piece) // 4 for piece in pieces if piece in odd or piece.isupper())
            surprise += sum(len(_RARE.findall(piece.lower())) for piece in pieces if piece[2:].islower())
        elif len(odd) > 5 or (len(run) > 15 and (odd or run.isupper() or len(_RARE.findall(run)) > 1)):
            return False
    return surprise <= 4


def _exists(path: str) -> bool:
    return "\0" not in path and os.path.lexists(os.path.expanduser(path))


def _yet_to_exist(path: str) -> str:
    """What follows the part that is on disk. A file's name is no secret, however it reads."""
    ends = (slash.start() for slash in re.finditer(r"(?<=.)/|$", path))
    return path[max((end for end in ends if _exists(path[:end])), default=0) :]
