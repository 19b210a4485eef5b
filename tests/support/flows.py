"""Short ways to write flows in tests."""

QUICK_RETRY = {"initial_interval": "20ms"}


def flow(server, *steps, writes="allow", connection=None, **fields):
    """`server` becomes the connection `acme`, with the further fields in `connection`."""
    connections = {"acme": server.connection(writes=writes, **(connection or {}))} if server else {}
    return {"connections": connections, "steps": list(steps), **fields}


def call(step, tool, /, **arguments):
    return {
        "id": step,
        "type": "mcp_call",
        "connection": "acme",
        "tool": tool,
        "arguments": arguments,
        "retry": QUICK_RETRY,
    }


def each(step, tool, /, over="rows", **fields):
    """Calls a tool with each row's `id`."""
    return call(step, tool, id="{{ row.id }}") | {"for_each": f"{{{{ {over} }}}}", **fields}


def value(step, /, **values):
    return {"id": step, "type": "set", "values": values}


def ids(count):
    return [{"id": str(number)} for number in range(count)]


def called(server, tool):
    return sorted(each["arguments"]["id"] for each in server.calls(tool))


def created(server):
    """The ids of `create` and of `create_many`."""
    many = [number for each in server.calls("create_many") for number in each["arguments"]["ids"]]
    return sorted(called(server, "create") + many)


def loop(*steps, name="each", over="rows", **fields):
    return {"id": name, "type": "flow", "for_each": f"{{{{ {over} }}}}", "steps": list(steps), **fields}


def create(step, number, **fields):
    return call(step, "create", id=number) | fields


def sub_flow(step, name, **fields):
    return {"id": step, "type": "flow", "flow": name, **fields}


CONFIRM = {"tool": "was_created", "arguments": {"id": "{{ row.id }}"}, "found": "result.exists"}
