# Data, then JavaScript, then Excel. Needs ANTHROPIC_API_KEY and a database's MCP server.
#   DATABASE_MCP_URL=https://... chainstay run flows/report_to_excel.yaml
description: Have Claude fetch recent orders, total them by customer, and save a workbook.
inputs:
  days: {type: integer, default: 7}
connections:
  database:
    url: ${DATABASE_MCP_URL}
    token: ${DATABASE_MCP_TOKEN:-}
steps:
  - id: orders
    type: agent
    connections: [database]
    prompt: List the orders of the last {{ input.days }} days.
    output_schema:
      type: object
      required: [orders]
      properties:
        orders:
          type: array
          items:
            type: object
            required: [customer, amount]
            properties: {customer: {type: string}, amount: {type: number}}
  - id: totals
    type: script
    with: {orders: "{{ steps.orders.data.orders }}"}
    javascript: |
      const totals = new Map();
      for (const {customer, amount} of orders) totals.set(customer, (totals.get(customer) ?? 0) + amount);
      return [...totals].map(([customer, total]) => ({customer, total})).sort((a, b) => b.total - a.total);
  - id: workbook
    type: write_table
    path: order-totals.xlsx
    rows: "{{ steps.totals.result }}"
