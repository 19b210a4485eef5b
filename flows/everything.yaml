# Calls MCP's reference server over each of the three transports. It needs Node, for npx.
#   chainstay run flows/everything.yaml -i a=20 -i b=22
# Chainstay starts the stdio server. The other two answer once you start them (they listen on every interface):
#   PORT=3001 npx -y @modelcontextprotocol/server-everything streamableHttp
#   PORT=3002 npx -y @modelcontextprotocol/server-everything sse
description: Add two numbers over stdio, then echo the sum over streamable HTTP and over SSE.
inputs:
  a: {type: number, default: 2}
  b: {type: number, default: 3}
connections:
  stdio:
    command: npx
    args: [-y, "@modelcontextprotocol/server-everything@2026.8.31", stdio]
    timeout: 2m  # npx downloads the server the first time.
  http:
    url: ${EVERYTHING_HTTP_URL:-http://127.0.0.1:3001/mcp}
  sse:
    url: ${EVERYTHING_SSE_URL:-http://127.0.0.1:3002/sse}
    transport: sse
steps:
  - id: sum
    type: mcp_call
    connection: stdio
    tool: get-sum
    arguments: {a: "{{ input.a }}", b: "{{ input.b }}"}
  - id: over_http
    type: mcp_call
    connection: http
    tool: echo
    arguments: {message: "{{ steps.sum.result }}"}
    retry: {attempts: 1}
  - id: over_sse
    type: mcp_call
    connection: sse
    tool: echo
    arguments: {message: "{{ steps.sum.result }}"}
    retry: {attempts: 1}
  - id: no_http
    type: set
    catches: [over_http]
    codes: [connection]
    recover: true
    values: {result: "Not running. The top of flows/everything.yaml says how to start it."}
  - id: no_sse
    type: set
    catches: [over_sse]
    codes: [connection]
    recover: true
    values: {result: "Not running. The top of flows/everything.yaml says how to start it."}
output:
  stdio: "{{ steps.sum.result }}"
  http: "{{ steps.over_http.result }}"
  sse: "{{ steps.over_sse.result }}"
