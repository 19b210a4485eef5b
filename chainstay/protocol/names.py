"""The names of Chainstay's own activities and signals. The prefix keeps them apart from a host worker's."""

BEGIN = "chainstay.begin"
EVALUATE = "chainstay.evaluate"
REPEAT = "chainstay.repeat"
JUDGE_ROUND = "chainstay.judge_round"
GATHER_ROUNDS = "chainstay.gather_rounds"
CLAUDE_TURN = "chainstay.claude_turn"
CLAUDE_TOOL = "chainstay.claude_tool"
MESSAGE_BATCH = "chainstay.message_batch"
CHECK_PAUSE = "chainstay.check_pause"
RECORD_DECISION = "chainstay.record_decision"
NOTIFY = "chainstay.notify"
ALERT = "chainstay.alert"
KEEP_EVENT = "chainstay.keep_event"
SAVE_OVERFLOW = "chainstay.save_overflow"
SUSPEND_RUN = "chainstay.suspend_run"
FINISH_RUN = "chainstay.finish_run"
CLOSE_SESSIONS = "chainstay.close_sessions"
LOAD_OUTPUT = "chainstay.load_output"

EVENT = "event"
EVENT_CAME = "chainstay.event_came"
CHILD_WAITS = "chainstay.child_waits"
SUSPEND = "chainstay.suspend"
UNPAUSED = "chainstay.unpaused"

UNAVAILABLE = "unavailable"
"""The type of an activity's failure when the blob store or Temporal is away. The run waits, and tries again."""
TAKEN_OVER = "taken_over"
"""The type of an activity's failure when another attempt has written to its journal."""

LONGEST_ID = 255
"""In bytes. Temporal's SQL databases hold no longer workflow id."""


def fitted_id(head: str, tail: str) -> str:
    """A workflow id from as much of `head` as leaves room for `tail`, which is ASCII and makes it unique."""
    return head.encode()[: LONGEST_ID - len(tail)].decode(errors="ignore") + tail
