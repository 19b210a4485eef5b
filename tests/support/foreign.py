"""Short ways to write other products' files in tests."""


def rule(name, kind, **configuration):
    return {"id": name, "type": kind, "configuration": configuration}


def transform(name, script):
    return rule(name, "jsTransform", jsScript=script)


def chain(nodes, *links, **about):
    """Each link is "from relation to"."""
    connections = [dict(zip(("fromId", "type", "toId"), link.split(), strict=True)) for link in links]
    return {"ruleChain": about, "metadata": {"nodes": nodes, "connections": connections}}


def node(label, kind, **data):
    return {"id": f"id-{label}", "type": kind, "position": {"x": 0, "y": 0}, "data": {"label": label, **data}}


def mapped(label, **values):
    return node(label, "set", mappings=[{"key": key, "value": value} for key, value in values.items()])


def workflow(nodes, *links):
    """Each link is "from to" or "from handle to"."""
    ends = [link.split() for link in links]
    edges = [
        {"source": f"id-{source}", "target": f"id-{target}", "sourceHandle": handle[0] if handle else None}
        for source, *handle, target in ends
    ]
    return {"nodes": nodes, "edges": edges}


TOOLS_EDGE = {"source": "helper", "sourceHandle": "tools", "target": "server", "targetHandle": "input"}


def agent_flow(server, *more, edges=(TOOLS_EDGE,), **agent):
    nodes = [{"id": "helper", "data": {"nodeType": "agent", **agent}}, {"id": "server", "nodeType": "mcp", **server}]
    return {"nodes": [*nodes, *more], "edges": list(edges)}
