"""The headers that each kind of sender gives a webhook, signed by its own library where it has one for Python."""

import hmac
import time
from base64 import b64encode
from datetime import UTC, datetime

import standardwebhooks
from slack_sdk.signature import SignatureVerifier

SECRET = "whsec_" + b64encode(b"a made-up key of 32 bytes, no more"[:32]).decode()
SIGNED = ["github", "stripe", "slack", "standard"]


def signed(scheme, content, *, secret=SECRET, age=0, id="msg_1"):
    when = int(time.time()) - age
    if scheme == "github":
        return {"X-Hub-Signature-256": "sha256=" + hmac.digest(secret.encode(), content, "sha256").hex()}
    if scheme == "stripe":
        from stripe import WebhookSignature

        return {"Stripe-Signature": WebhookSignature.generate_signature_header(content.decode(), secret, when)}
    if scheme == "slack":
        signature = SignatureVerifier(secret).generate_signature(timestamp=str(when), body=content)
        return {"X-Slack-Signature": signature, "X-Slack-Request-Timestamp": str(when)}
    if scheme == "standard":
        signature = standardwebhooks.Webhook(secret).sign(id, datetime.fromtimestamp(when, UTC), content)
        return {"webhook-id": id, "webhook-timestamp": str(when), "webhook-signature": signature}
    return {"Authorization": f"Bearer {secret}"} if scheme == "token" else {}
