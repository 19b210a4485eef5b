"""Short ways to write Claude steps, and to read what the stand-in was sent."""

from tests.support.flows import QUICK_RETRY

PUBLIC = "https://acme.example/mcp"


def agent(**fields):
    return {"id": "ask", "type": "agent", "prompt": "Go.", "connections": ["acme"], "retry": QUICK_RETRY, **fields}


def message(**fields):
    servers = {} if "connections" in fields else {"servers": [{"url": PUBLIC, "name": "acme"}]}
    return {"id": "ask", "type": "mcp_message", "prompt": "Go.", "retry": QUICK_RETRY, **servers, **fields}


def batched(**fields):
    return agent(**{"connections": [], "via": "batch", "for_each": "{{ rows }}", "prompt": "{{ row.id }}", **fields})


def sizes(api):
    return [len(batch.requests) for batch in api.batches.made]


def prompt_of(request):
    return request["messages"][0]["content"]


def results(request):
    """(is_error, text) of each tool result that a request ends with."""
    blocks = request["messages"][-1]["content"]
    return [(block["is_error"], " ".join(each.get("text", "") for each in block["content"])) for block in blocks]


def turn_of(request):
    return sum(each["role"] == "assistant" for each in request["messages"])


def shown(lines):
    """The text that a watcher is left with, and how often some was withdrawn."""
    streams, resets = {}, 0
    for line in lines:
        if line["kind"] == "start":
            resets += bool(streams.get(line["stream"]))
            streams[line["stream"]] = ""
        elif line["kind"] == "text":
            streams[line["stream"]] += line["text"]
    return "".join(streams.values()), resets


async def watched(project, run_id):
    return [line async for _, lines in project.runs.get(run_id).follow() for line in lines]


async def stored(project, run_id):
    """All that a run left in history and in the blob store."""
    history = await project.runs.client.get_workflow_handle(run_id).fetch_history()
    blobs = project.runs.runtime.blobs
    contents = await blobs.get_all(await blobs.keys("runs"))
    return b"".join([*(event.SerializeToString() for event in history.events), *contents])
