# Handles only what is new since the last run, and says how much that was. Change the two tools to your servers'.
#   chainstay schedule add nightly_new_items --cron '0 2 * * *'
#   chainstay state nightly_new_items
description: Copy the items that are new since the last run.
connections:
  crm: {url: "${CRM_MCP_URL}", token: "${CRM_MCP_TOKEN:-}"}
  billing: {url: "${BILLING_MCP_URL}", token: "${BILLING_MCP_TOKEN:-}", tools: [create], writes: allow}
steps:
  - id: fetch
    type: mcp_call
    connection: crm
    tool: list_items
    arguments: {cursor: "{{ previous.next_cursor }}"}
    repeat: {until: "{{ not result.next_cursor }}", collect: items}
  - id: copy
    type: mcp_call
    connection: billing
    tool: create
    for_each: "{{ steps.fetch.rows }}"
    where: state.last_id is none or row.id > state.last_id
    # A failed row holds `last_id` back, so the next run meets its neighbours again.
    once: "{{ row.id }}"
    arguments: {id: "{{ row.id }}"}
    continue_on_error: true
  - id: report
    type: log
    message: "{{ steps.copy.succeeded - steps.copy.remembered }} new items were copied, and {{ steps.copy.failed }} failed."
remember:
  last_id: "{{ steps.fetch.rows | map(attribute='id') | max | default(none) }}"
