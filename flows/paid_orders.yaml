# A shop's webhook starts a payment, and the order ships when the payment provider calls back, days later perhaps.
# Change the two tools to your servers'.
#   chainstay worker --hooks 8241
#   curl http://127.0.0.1:8241/hooks/paid_orders -H "Authorization: Bearer $SHOP_WEBHOOK_TOKEN" --json '{"order": 7}'
description: Ask for an order's payment, and ship it once it is paid.
webhook:
  verify: token
  secret: ${SHOP_WEBHOOK_TOKEN}
  key: "{{ body.order }}"
  input: {order: "{{ body.order }}"}
inputs:
  order: {type: integer}
connections:
  payments: {url: "${PAYMENTS_MCP_URL}", token: "${PAYMENTS_MCP_TOKEN:-}", tools: [create], writes: allow}
  warehouse: {url: "${WAREHOUSE_MCP_URL}", token: "${WAREHOUSE_MCP_TOKEN:-}", tools: [put], writes: allow}
steps:
  - id: charge
    type: mcp_call
    connection: payments
    tool: create
    arguments: {id: "{{ input.order }}", note: "{{ run.callback_url }}/settled"}
  - id: payment
    type: wait_for
    event: settled
    deadline: 14d
  - id: ship
    type: mcp_call
    connection: warehouse
    tool: put
    when: steps.payment.result.status == 'paid'
    arguments: {id: "{{ input.order }}"}
output: {order: "{{ input.order }}", payment: "{{ steps.payment.result.status }}"}
