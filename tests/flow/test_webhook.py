import pytest

from chainstay.formats.native import build_flow
from chainstay.formats.writing import without_credentials
from chainstay.nodes import NODES

STEPS = [{"id": "say", "type": "log", "message": "hello"}]
GITHUB = {"verify": "github", "secret": "${HOOK}"}
INPUTS = {"order": {"type": "integer"}, "note": {"default": ""}}


def problems(webhook, **fields):
    found = build_flow({"webhook": webhook, "steps": STEPS, **fields}, "f", NODES)[1]
    return [f"{'.'.join(map(str, at))}: {message}" for at, message in found]


@pytest.mark.parametrize(
    ("webhook", "said"),
    [
        ({}, "webhook: `verify` is missing"),
        (None, "webhook: `verify` is missing"),
        (True, "webhook: should be"),
        ({"secret": "x"}, "webhook: `verify` is missing"),
        ({"verify": "gitlab", "secret": "x"}, "webhook.verify: should be 'github', 'stripe'"),
        ({"verify": "stripe"}, "needs a `secret`"),
        ({"verify": "token", "secret": " "}, "needs a `secret`"),
        ({"verify": "none", "secret": "x"}, "checks no `secret`"),
        ({"verify": "token", "secret": "{{ body.token }}"}, "takes no `{{ }}`"),
        (GITHUB | {"key": "body.id"}, "every request the first one's run"),
        (GITHUB | {"kye": "{{ body.id }}"}, "Did you mean 'key'?"),
        (GITHUB | {"when": "input.action == 'opened'"}, "webhook.when: there is nothing named 'input'"),
        (GITHUB | {"input": {"a": "{{ body. }}"}}, "webhook.input.a: In '{{ body. }}'"),
        (GITHUB | {"key": "{{ headers['x-github-delivery'] }}"}, "a replay could change this key"),
        (GITHUB | {"key": "{{ headers['webhook-id'] }}"}, "a replay could change this key"),
        (GITHUB | {"key": "{{ body.id }}{{ query.get('n') }}"}, "does not cover `query`"),
        (GITHUB | {"input": {"a": "{{ headers.Authorization }}"}}, "'Authorization' carries credentials"),
        (GITHUB | {"input": {"a": "${HOOK}"}}, "${HOOK} is a credential"),
        (GITHUB | {"input": {"a": "${API_TOKEN}"}}, "${API_TOKEN} is a credential"),
    ],
)
def test_what_is_wrong_with_a_webhook_is_found(webhook, said):
    [problem] = problems(webhook)
    assert said in problem


@pytest.mark.parametrize(
    "webhook",
    [
        {"verify": "none"},
        GITHUB | {"key": "{{ body.after }}", "when": "headers['X-GitHub-Event'] == 'push'", "input": "{{ query }}"},
        {"verify": "standard", "secret": "${HOOK}", "key": "{{ headers['Webhook-Id'] }}"},
        {"verify": "token", "secret": 12345, "key": "{{ headers['x-shopify-webhook-id'] }}", "input": {"a": "${SHOP}"}},
    ],
)
def test_a_sound_webhook_passes(webhook):
    assert problems(webhook) == []


def test_the_input_is_held_against_the_flows_inputs():
    assert problems(GITHUB | {"input": {"order": "{{ body.n }}", "rows": "{{ body.items }}"}}, inputs=INPUTS) == []
    misspelt, missing = problems(GITHUB | {"input": {"ordr": "{{ body.n }}"}}, inputs=INPUTS)
    assert "Did you mean 'order'?" in misspelt
    assert "the input 'order' is missing" in missing


def test_convert_leaves_a_written_secret_out():
    cleaned, _ = without_credentials({"webhook": {"verify": "token", "secret": "open sesame"}, "steps": STEPS})
    assert cleaned["webhook"]["secret"] == "${WEBHOOK_SECRET}"
