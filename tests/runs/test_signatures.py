import hmac
import random
import time
from base64 import b64encode

import pytest

from chainstay.errors import ChainstayError
from chainstay.runs.signatures import UnverifiedError, verify
from chainstay.runs.webhooks import Headers
from tests.support.senders import SECRET, SIGNED, signed

BODY = '{"id": "evt_1", "name": "Zoë", "amount": 10}\n'.encode()
OTHER = "whsec_" + b64encode(b"another made-up key").decode()


def passes(scheme, headers, content=BODY, secret=SECRET):
    try:
        verify(scheme, secret, Headers(headers.items()), content)
    except UnverifiedError:
        return False
    return True


def test_githubs_documented_example_passes():
    headers = {"X-Hub-Signature-256": "sha256=757107ea0eb2509fc211221cce984b8a37570b6d7586c22c46f4379c8b043e17"}
    assert passes("github", headers, b"Hello, World!", "It's a Secret to Everybody")
    assert not passes("github", headers, b"Hello, World?", "It's a Secret to Everybody")


@pytest.mark.parametrize("scheme", SIGNED)
def test_what_the_sender_signed_passes_and_no_other_body(scheme):
    headers = signed(scheme, BODY)
    assert passes(scheme, headers)
    for at in range(len(BODY)):
        assert not passes(scheme, headers, BODY[:at] + bytes([BODY[at] ^ 1]) + BODY[at + 1 :])
    assert not passes(scheme, headers, BODY.strip())


@pytest.mark.parametrize("scheme", [*SIGNED, "token"])
def test_no_other_secret_scheme_or_header_passes(scheme):
    headers, chance = signed(scheme, BODY), random.Random(1)
    assert passes(scheme, headers)
    assert not passes(scheme, signed(scheme, BODY, secret=OTHER))
    assert not any(passes(scheme, signed(other, BODY)) for other in {*SIGNED, "token", "none"} - {scheme})
    for name, value in headers.items():
        assert not passes(scheme, {key: each for key, each in headers.items() if key != name})
        for at in range(len(value)):
            assert not passes(scheme, headers | {name: value[:at]})
            changed = chance.choice([each for each in "0aZ=,.é\x00٣" if each.lower() != value[at].lower()])
            assert not passes(scheme, headers | {name: value[:at] + changed + value[at + 1 :]})


@pytest.mark.parametrize("scheme", ["stripe", "slack", "standard"])
def test_a_signed_time_must_be_near_ours(scheme, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1_800_000_000.0)
    passed = [passes(scheme, signed(scheme, BODY, age=age)) for age in (-301, -300, 0, 300, 301)]
    assert passed == [False, True, True, True, False]


def test_either_signature_passes_while_a_secret_is_changed(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1_800_000_000.0)
    old, new = (signed("stripe", BODY, secret=each)["Stripe-Signature"] for each in (OTHER, SECRET))
    assert passes("stripe", {"Stripe-Signature": f"{old},{new.partition(',')[2]},v0=00"})
    assert not passes("stripe", {"Stripe-Signature": new.replace("v1=", "v0=")})
    old, new = (signed("standard", BODY, secret=each) for each in (OTHER, SECRET))
    assert passes("standard", new | {"webhook-signature": f"{old['webhook-signature']} {new['webhook-signature']}"})


def test_standard_webhooks_in_their_other_spellings():
    headers = signed("standard", BODY)
    assert passes("standard", {name.replace("webhook", "svix"): value for name, value in headers.items()})
    assert passes("standard", headers, secret=SECRET.removeprefix("whsec_").rstrip("="))


def test_a_token_may_be_the_password_of_an_address():
    def basic(text):
        return {"Authorization": f"Basic {b64encode(text.encode()).decode()}"}

    assert passes("token", basic(f"anyone:{SECRET}"))
    assert not any(passes("token", each) for each in (basic(f"{SECRET}:"), basic(""), {"Authorization": "Basic é"}))


@pytest.mark.parametrize("scheme", [*SIGNED, "token"])
@pytest.mark.parametrize("secret", ["", "whsec_"])
def test_an_empty_secret_lets_nobody_in(scheme, secret):
    headers = {"X-Hub-Signature-256": "sha256=" + hmac.digest(b"", BODY, "sha256").hex(), "Authorization": "Bearer "}
    with pytest.raises(ChainstayError, match="is empty") as raised:
        verify(scheme, secret, Headers(headers.items()), BODY)
    assert raised.value.code == "invalid_flow"


def test_a_standard_secret_must_be_base64():
    with pytest.raises(ChainstayError, match="then base64"):
        verify("standard", "whsec_!!!!", Headers(), BODY)
