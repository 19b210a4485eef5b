"""What a test tells the stand-in for Claude to do. claude_server.py shows how the pieces are used."""

from dataclasses import dataclass, field


@dataclass
class Turn:
    parts: tuple
    stop: str | None
    delay: float
    usage: dict
    thinking: str | None


@dataclass
class Status:
    code: int
    message: str
    headers: dict = field(default_factory=dict)
    error_code: str | None = None


@dataclass
class Fault:
    kind: str
    value: object = None


def reply(*parts, stop=None, delay=0, usage=None, thinking=""):
    """One message. `stop` defaults to tool_use or end_turn, and `delay` is the seconds between pieces of text.

    Like a current model's, it opens with a signed thinking block, unless `thinking` is None.
    """
    return Turn(parts, stop, delay, {"input_tokens": 10, "output_tokens": 5, **(usage or {})}, thinking)


def status(code, message="scripted failure", *, retry_after=None, error_code=None, headers=None):
    wait = {} if retry_after is None else {"retry-after": str(retry_after)}
    return Status(code, message, wait | (headers or {}), error_code)


def by_turn(*answers):
    """A script that picks by how many assistant messages the request holds, so a repeated request gets the same."""
    return lambda request: answers[sum(message["role"] == "assistant" for message in request["messages"])]


def tool_use(name, arguments):
    return {"type": "tool_use", "name": name, "input": arguments}


def half_tool_use(name, arguments):
    """A tool call whose arguments stop halfway. End the reply with stop="max_tokens"."""
    return {**tool_use(name, arguments), "half": True}


def mcp_use(server, name, arguments):
    """The connector calls the tool, and adds its result to the reply."""
    return {"type": "mcp_tool_use", "server_name": server, "name": name, "input": arguments}


def error_event(kind="overloaded_error"):
    """The stream ends with an error event. Without streaming, the answer is a 500."""
    return Fault("error", kind)


def hold(event):
    """The reply stalls here until the threading.Event is set, or the stand-in closes."""
    return Fault("hold", event)


CUT = Fault("cut")  # the socket closes here
EARLY_END = Fault("end")  # the response ends cleanly here, with no stop reason
