"""Turns a file's bytes into text."""

import codecs
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import filterfalse
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from chainstay.clients.tables.files import invalid, option

_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")
_WESTERN = "cp1252"
_ALIKE = (_WESTERN, "cp1250", "cp1254")
_RARER = {"iso8859-2": 0.95, "mac-roman": 0.8, "cp850": 0.8, "cp852": 0.8}
"""Each with a factor for its score, so that a few words do not make it a rival of the Windows code pages."""
_LATIN = (*_ALIKE, "cp1257", *_RARER)
_ALPHABETS = ("cp1251", "koi8-r", "cp866", "cp1253", "cp1255", "cp1256", "cp874")
_OTHER_SCRIPTS = (*_ALPHABETS, "gb18030", "big5", "cp932", "euc_jis_2004", "cp949")
# chardet scores by language, and a list of Western names mixes languages, so that code page gets a head start. A few
# words score near 0.02 in any code page, which is why a factor alone is not enough.
_HEAD_START, _HEAD_START_BONUS = 1.3, 0.004
_CLOSE_CALL, _CLOSE_CALL_BONUS = 1.1, 0.005
_LEAST_CONFIDENCE = 0.003
_UTF8_ACCENT = re.compile(rb"(?<![\x80-\xff])(?:\xc3|\xe2\x80)[\x80-\xbf](?![\x80-\xff])")
_WIDE_OR_MARKED = re.compile(rb"\xef\xbb\xbf|\xff\xfe|\xfe\xff|.{0,31}\0", re.DOTALL)
_WORD = re.compile(rb"[^\x00-\x3f]+")
_BLOCK_BYTES = 64 * 1024
_REMEDY = f"Save the file as UTF-8, or give {option('encoding')}."
_WORDS_READ = 400  # chardet scores the first 16 KB of what it is given.
_WORDS_SHOWN = 4


def find_encoding(path: Path, given: str | None) -> str:
    """The one that is given, or else chardet's choice. A close call is refused."""
    with path.open("rb") as file:
        start = file.read(_BLOCK_BYTES)
        if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise invalid(path, "this is a workbook or an archive, not text. Save it as .xlsx or as CSV.")
        if given:
            return _named(path, given)
        sample = start if _WIDE_OR_MARKED.match(start) else _sample(file, start)
    if not sample:
        return "utf-8-sig"

    from chardet import detect_all

    # Other scripts come in runs of high bytes. Without one, `°C` would pass for a Chinese character.
    has_runs = re.search(rb"[\x80-\xff]{2}", sample)
    offered = _UNICODE + _LATIN + (_OTHER_SCRIPTS if has_runs else ())
    found = detect_all(sample, ignore_threshold=True, include_encodings=offered, compat_names=False)
    scores = {each["encoding"]: _score(each) for each in found if each["encoding"]}
    if not scores or (has_runs and found[0]["confidence"] < _LEAST_CONFIDENCE):
        raise invalid(path, f"its encoding cannot be told. {_REMEDY}")
    best = max(scores, key=scores.__getitem__)
    if best.startswith("utf-16"):
        return best
    if best.startswith("utf-8") or _UTF8_ACCENT.search(sample):  # With a stray byte, reading names its line.
        return "utf-8-sig"
    for other, score in scores.items():
        if (score + _CLOSE_CALL_BONUS * (other == _WESTERN)) * _CLOSE_CALL >= scores[best]:
            for word in sample.split():
                if (one := word.decode(best, "replace")) != (two := word.decode(other, "replace")):
                    raise invalid(path, f"a word could be {one[:40]!r} in {best} or {two[:40]!r} in {other}. {_REMEDY}")
    return best


def _score(found: Mapping[str, Any]) -> float:
    if found["encoding"] in _RARER:
        return float(found["confidence"] * _RARER[found["encoding"]])
    # Turkish in Windows-1254 looks like Icelandic in Windows-1252, and is the more common.
    favoured = found["encoding"] == _WESTERN and found["language"] != "is"
    return float(found["confidence"] * _HEAD_START + _HEAD_START_BONUS if favoured else found["confidence"])


def _sample(file: BinaryIO, start: bytes) -> bytes:
    """Words alone, since chardet knows prose and is misled by digits and separators. Empty if all is ASCII.

    Those that tell code pages apart come first, and three times. The others show the language.
    """
    if not (telling := _telling_words(file)):
        return b""
    whole = start.rstrip(bytes(range(0x40, 0x100)))  # It may end inside a character.
    others = filterfalse(set(telling).__contains__, _WORD.findall(whole))
    return b"\n%b\n" % b"\n".join(telling) * 3 + b" %b " % b" ".join(others)


def _telling_words(file: BinaryIO) -> list[bytes]:
    """The first words that are not ASCII, wherever in the file they are. `Müller` tells less than `Muñoz`."""
    file.seek(0)
    words: dict[bytes, None] = {}
    while len(words) < _WORDS_READ and (block := file.read(_BLOCK_BYTES)):
        block += file.readline(_BLOCK_BYTES * 256)  # so as not to end inside a character
        if not block.isascii():
            words.update(dict.fromkeys(filterfalse(bytes.isascii, _WORD.findall(block))))
    differing = [word for word in words if len({word.decode(each, "replace") for each in _ALIKE}) > 1]
    return (differing or list(words))[:_WORDS_READ]


def _named(path: Path, given: str) -> str:
    try:
        "".encode(given)  # Unlike a look-up, this refuses codecs that are not for text.
    except (LookupError, ValueError):
        raise invalid(path, f"there is no encoding {given!r}. Use a name such as utf-8, cp1252 or gbk.") from None
    name = codecs.lookup(given).name
    return "utf-8-sig" if name == "utf-8" else name


def encoding_note(path: Path, encoding: str) -> str | None:
    """Names a code page, with some of the file's words, by which a reader sees at once if it is the wrong one."""
    if encoding.startswith("utf"):
        return None
    with path.open("rb") as file:
        words = ", ".join(word.decode(encoding, "replace")[:30] for word in _telling_words(file)[:_WORDS_SHOWN])
    name = encoding.replace("cp125", "Windows-125")
    return f"{path.name} was read as {name} ({words}). If those letters are wrong, give {option('encoding')}."


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[TextIO]:
    try:
        with path.open(encoding=encoding, newline="") as file:
            yield file
    except UnicodeError as error:
        line = None
        if isinstance(error, UnicodeDecodeError):
            with path.open(encoding=encoding, errors="replace") as file:
                line = next((number for number, text in enumerate(file, 1) if "\ufffd" in text), None)
        message = f"the text is damaged, mixes encodings, or is not {encoding.removesuffix('-sig')}. {_REMEDY}"
        raise invalid(path, message, line) from None
