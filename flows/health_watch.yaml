# Schedule, check, branch, act, notify. Needs ANTHROPIC_API_KEY, an operations MCP server and a chat webhook.
#   chainstay schedule add health_watch --every 10m
description: Check a service, and if it is unwell, have Claude repair it and tell the team.
inputs:
  service: {type: string, default: checkout}
connections:
  operations:
    url: ${OPERATIONS_MCP_URL}
    token: ${OPERATIONS_MCP_TOKEN:-}
steps:
  - id: check
    type: agent
    connections: [operations]
    prompt: Is the service {{ input.service }} healthy? Change nothing.
    output_schema:
      type: object
      required: [status, reason]
      properties: {status: {enum: [healthy, unhealthy]}, reason: {type: string}}
    route: "{{ result.status }}"
  - id: repair  # Each of its writes waits for `chainstay approve`.
    type: mcp_message
    after: {check: unhealthy}
    connections: [operations]
    prompt: "Repair the service {{ input.service }}, and say what you did. The finding: {{ steps.check.data.reason }}"
  - id: notify
    type: http
    method: POST
    url: ${TEAM_WEBHOOK}
    body: {text: "{{ input.service }} was unhealthy. {{ steps.repair.text }}"}
output: "{{ steps.check.data }}"
