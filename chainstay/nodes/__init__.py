"""One pure spec per node type. The JSON Schema and the node reference are generated from them."""

from chainstay.flow.step import Step
from chainstay.nodes.agent import Agent
from chainstay.nodes.approval import Approval
from chainstay.nodes.discover_tools import DiscoverTools
from chainstay.nodes.fail import Fail
from chainstay.nodes.http import Http
from chainstay.nodes.log import Log
from chainstay.nodes.mcp_call import McpCall
from chainstay.nodes.mcp_message import McpMessage
from chainstay.nodes.mcp_prompt import McpPrompt
from chainstay.nodes.mcp_resource import McpResource
from chainstay.nodes.read_table import ReadTable
from chainstay.nodes.script import Script
from chainstay.nodes.set_values import SetValues
from chainstay.nodes.sql import Sql
from chainstay.nodes.sub_flow import SubFlow
from chainstay.nodes.wait import Wait
from chainstay.nodes.wait_for import WaitFor
from chainstay.nodes.write_table import WriteTable

Specs = dict[str, type[Step]]


def by_type(*specs: type[Step]) -> Specs:
    return {spec.model_fields["type"].default: spec for spec in specs}


NODES = by_type(
    McpCall,
    DiscoverTools,
    McpResource,
    McpPrompt,
    McpMessage,
    Agent,
    SetValues,
    Script,
    Sql,
    Http,
    SubFlow,
    ReadTable,
    WriteTable,
    Wait,
    WaitFor,
    Approval,
    Log,
    Fail,
)
