import gzip
import random
from decimal import Decimal

import pytest

from chainstay import limits
from chainstay.binary import from_bytes
from chainstay.clients.http_bodies import encode_body
from chainstay.clients.request_bodies import FORM, JSON, read_body
from chainstay.errors import ChainstayError
from chainstay.json_values import dumps

FILE = from_bytes(bytes(range(256)) * 5000, "application/pdf", "Zoë.pdf")
FIELDS = {"name": "Zoë & co", "tags": ["a", "b"], "zip": "00501", "note": ""}


@pytest.mark.parametrize(
    ("content", "kind", "value"),
    [
        (b"", JSON, None),
        (b'\xef\xbb\xbf {"a": 1}\n', "Application/JSON; charset=UTF-8", {"a": 1}),
        (b'"paid"', "application/cloudevents+json", "paid"),
        (
            b"[12345678901234567.89, 98765432109876543210]",
            JSON,
            [Decimal("12345678901234567.89"), 98765432109876543210],
        ),
        (rb'{"cut": "\ud83d"}', JSON, {"cut": "\ufffd"}),
        (b'{"a": "x=1&b=2"}', FORM, {"a": "x=1&b=2"}),
        (b'{"a": 1}', "", {"a": 1}),
        (b"name=Zo%EB", f"{FORM}; charset=windows-1252", {"name": "Zoë"}),
        (b"paid", FORM, "paid"),
        (b"00501", "text/plain", "00501"),
        (b"[urgent] disk full", "text/plain", "[urgent] disk full"),
    ],
)
def test_a_body_is_read_as_its_sender_meant(content, kind, value):
    assert read_body(content, kind) == value


@pytest.mark.parametrize(("kind", "form"), [(FORM, FIELDS), ("multipart/form-data", FIELDS | {"scan": FILE})])
def test_forms_keep_their_text_and_files(kind, form):
    assert read_body(*encode_body(form, kind)) == form


@pytest.mark.parametrize(
    ("content", "kind", "said"),
    [
        (b'{"a": 1,}', JSON, "not valid JSON: .* column"),
        (b'{"a": 1', FORM, "not valid JSON"),
        (b'{"a": NaN}', JSON, "not a number"),
        (b"[1e999]", JSON, "not a number"),
        pytest.param(b"[%s]" % (b"9" * 5000), JSON, "4300 digits", id="digits"),
        pytest.param(b"[" * 65 + b"]" * 65, JSON, "64 levels", id="deep"),
        pytest.param(b"[" * 100_000, JSON, "64 levels", id="deeper"),
        pytest.param(gzip.compress(b"{}"), JSON, "uncompressed", id="gzip"),
        (b"name=Zo%EB", FORM, "not utf-8 text"),
        (b"a=1", f"{FORM}; charset=klingon", "unknown character set"),
        pytest.param(b"a=1&" * (limits.WEBHOOK_FIELDS + 1), FORM, "fields", id="fields"),
        (b"--x\r\nContent-Disposition: form-data; name=a\r\n\r\n1", "multipart/form-data; boundary=x", "ends before"),
        (b"a", "multipart/form-data", "boundary"),
    ],
)
def test_a_bad_body_is_refused_with_the_cause(content, kind, said):
    with pytest.raises(ChainstayError, match=said):
        read_body(content, kind)


def test_a_damaged_body_gives_json_or_a_refusal():
    chance, outcomes = random.Random(17), set()
    whole = [encode_body(FIELDS, kind) for kind in (JSON, FORM, "multipart/form-data", f"{FORM}; charset=utf-7")]
    for _ in range(3000):
        content, kind = chance.choice(whole)
        at = chance.randrange(len(content))
        piece = chance.choice([chance.randbytes(2), b"\r\n", b"%", b"\\ud800", b"%2B2AA-", b'"', b""])
        try:
            dumps(read_body(content[:at] + piece + content[at + chance.randrange(3) :], kind))
            outcomes.add("read")
        except ChainstayError as error:
            outcomes.add(error.code)
    assert outcomes == {"read", "invalid_input"}
