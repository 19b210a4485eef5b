# System A, transform, system B, log. Change the two tools and their arguments to your servers'.
#   CRM_MCP_URL=https://... BILLING_MCP_URL=https://... chainstay run flows/sync_systems.yaml
description: Copy each item from one system to another, once, however often it runs.
connections:
  crm: {url: "${CRM_MCP_URL}", token: "${CRM_MCP_TOKEN:-}"}
  billing:
    url: ${BILLING_MCP_URL}
    token: ${BILLING_MCP_TOKEN:-}
    tools: [create]
    writes: allow
    rate_limit: {per_second: 20, burst: 10}
steps:
  - id: fetch
    type: mcp_call
    connection: crm
    tool: list_items
    arguments: {cursor: "{{ previous.next_cursor }}"}
    repeat: {until: "{{ not result.next_cursor }}", collect: items}
  - id: shape
    type: set
    for_each: "{{ steps.fetch.rows }}"
    values: {note: "Copied from CRM item {{ row.id }}"}
  - id: copy
    type: mcp_call
    connection: billing
    tool: create
    for_each: "{{ steps.shape.rows }}"
    once: "{{ row.id }}"
    arguments: {id: "{{ row.id }}", note: "{{ row.note }}"}
    continue_on_error: true
  - id: done
    type: log
    message: "{{ steps.copy.succeeded }} items are in billing, and {{ steps.copy.failed }} failed."
