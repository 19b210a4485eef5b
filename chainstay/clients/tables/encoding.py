"""Turns a file's bytes into text."""

import codecs
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TextIO

from chainstay.clients.tables.files import invalid, option
from chainstay.errors import ChainstayError

_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")
_LATIN = ("cp1252", "cp1250", "cp1254")
_OTHER_SCRIPTS = ("cp1251", "cp1253", "cp1255", "cp1256", "gb18030", "big5", "cp932", "cp949")
# A list of Western names mixes languages, so it fits no one language's model as well as a list of Czech names does.
# So another code page must lead Windows-1252 by the first factor to be a candidate, and by the second to be sure.
_POSSIBLE_LEAD, _SURE_LEAD = 1.5, 3
_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_HEADER_BYTES = 32  # UTF-16 without a mark has a zero byte among these.
_BLOCK_BYTES = 64 * 1024
_SAMPLE_BYTES = 16 * 1024
_WORD = re.compile(rb"[^\x00-\x2f;]+")
# Accents or quotes in UTF-8. Read as a Latin code page for the sake of one stray byte, they would be garbled.
_UTF8_IN_LATIN = re.compile(rb"(?:\xc3|\xe2\x80)[\x80-\xbf]")
# What Central European letters turn into when read as Windows-1252, where no Western language would have them.
_NOT_WESTERN = re.compile(
    r"[a-zà-ÿ]{3}[³¹¾]|[A-Za-zà-ÿ][£¥³¹¾¿][a-zà-ÿ]|^[£¥¯¼ª][a-zà-ÿ]{2}(?!s?$)|[a-z]{2}º[a-z]|[a-zó]Ÿ|^Œ[^iuIU]"
    r"|[a-z]œ[^iu]|[a-z]{3}[iaeo]æ$|[ìù][a-z]|ñ[b-df-hj-np-tv-z]|[a-z]{2}[aeio]ñ$|^È[a-zà-ÿ]{3}|[aeiáí]è$|[aeiouáí]èk"
    r"|ø.*[áíý]|[áíý].*ø|ã[b-df-hj-np-rt-z](?![aeio]*nh)|ê[bgk]|[aeu]ò$|õ(?!e)|è[aiouáí]"
)
# A Spanish ñ, an Italian final è, ì or ò, and the ³ of m³ are Polish or Czech letters too, which seldom come alone.
_USUALLY_WESTERN = re.compile(rb"\xf1|[\xe8\xec\xf2]$|^[cdk]?m\xb3$")
# Turkish letters turn into those of Icelandic, which seldom comes without its other accents.
_TURKISH, _ICELANDIC = re.compile(r"[ýþðÝÞÐ]"), re.compile(r"[áéíóúæøÁÉÍÓÚÆØ]|ður")


def find_encoding(path: Path, given: str | None) -> str:
    with path.open("rb") as file:
        start = file.read(_BLOCK_BYTES)
        if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise invalid(path, "this is a workbook or an archive, not text. Save it as .xlsx or as CSV.")
        if given:
            return _named(path, given)
        sample = start if b"\0" in start[:_HEADER_BYTES] or start.startswith(_MARKS) else _telling_words(file)
    if not sample:
        return "utf-8-sig"

    from chardet import detect_all

    # A word in another script is a run of high bytes, where an accent stands alone.
    known = _UNICODE + _LATIN + (_OTHER_SCRIPTS if re.search(rb"[\x80-\xff]{2}", sample) else ())
    found = detect_all(sample, ignore_threshold=True, include_encodings=known, compat_names=False)
    name = found[0]["encoding"]
    if name is None:
        raise invalid(path, f"this is not text in a known encoding. Save it as UTF-8, or give {option('encoding')}.")
    if name == "utf-8" or (name.startswith("cp125") and _UTF8_IN_LATIN.search(sample)):
        return "utf-8-sig"
    western = next((each["confidence"] for each in found if each["encoding"] == "cp1252"), 0)
    sure = found[0]["confidence"] >= _SURE_LEAD * western
    if name in _UNICODE or (sure and (name != "cp1250" or "\ufffd" in sample.decode("cp1252", "replace"))):
        return name
    # A few words are too few for the library's statistics alone, so their spelling counts too.
    words = {word: word.decode("cp1252", "replace") for word in re.split(rb"[\s\d]+", sample)}
    odd = next((word for word, text in words.items() if _NOT_WESTERN.search(text)), None)
    if sure and odd:
        return name
    differing = (word for word in words if _differs(_USUALLY_WESTERN.sub(b"", word), name))
    if found[0]["confidence"] >= _POSSIBLE_LEAD * western and (word := next(differing, None)):
        raise _unsure(path, word, name)
    if odd:
        raise _unsure(path, odd, "cp1250")
    turkish = next((word for word, text in words.items() if _TURKISH.search(text)), None)
    if turkish and not any(map(_ICELANDIC.search, words.values())):
        raise _unsure(path, turkish, "cp1254")
    return "cp1252"


def _unsure(path: Path, word: bytes, other: str) -> ChainstayError:
    readings = " or ".join(f"{word.decode(each, 'replace')[:40]!r} in {each}" for each in (other, "cp1252"))
    return invalid(path, f"a word could be {readings}. Save the file as UTF-8, or give {option('encoding')}.")


def _differs(word: bytes, encoding: str) -> bool:
    return word.decode(encoding, "replace") != word.decode("cp1252", "replace")


def _telling_words(file: BinaryIO) -> bytes:
    """The first words that are not ASCII, wherever they are. The others would only outweigh them."""
    file.seek(0)
    sample = b""
    while len(sample) < _SAMPLE_BYTES and (block := file.read(_BLOCK_BYTES)):
        block += file.readline(_BLOCK_BYTES * 256)  # so as not to end inside a character
        if not block.isascii():
            sample += b"".join(b"\n%b\n" % word for word in _WORD.findall(block) if not word.isascii())
    return sample


def _named(path: Path, given: str) -> str:
    try:
        "".encode(given)  # Unlike a look-up, this refuses codecs that are not for text.
    except (LookupError, ValueError):
        raise invalid(path, f"there is no encoding {given!r}. Use a name such as utf-8, cp1252 or gbk.") from None
    name = codecs.lookup(given).name
    return "utf-8-sig" if name == "utf-8" else name


def encoding_note(path: Path, encoding: str) -> str | None:
    if encoding.startswith("utf"):
        return None
    name = encoding.replace("cp125", "Windows-125")
    return f"{path.name} was read as {name}. If its letters come out wrong, give {option('encoding')}."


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
        message = (
            f"the text is damaged, mixes encodings, or is not {encoding.removesuffix('-sig')}. "
            f"Save the file as UTF-8, or give {option('encoding')}."
        )
        raise invalid(path, message, line) from None
