name: demo
description: Look up what each customer owes, and send an invoice.
connections:
  billing:
    command: ${DEMO_PYTHON}
    args: [-m, chainstay.demo.server]
    writes: allow
steps:
  - id: balance
    type: mcp_call
    connection: billing
    tool: get_balance
    for_each: "{{ rows }}"
    arguments: {customer: "{{ row.customer }}"}
  - id: invoice
    type: mcp_call
    connection: billing
    tool: send_invoice
    for_each: "{{ steps.balance.rows }}"
    concurrency: 4
    arguments: {customer: "{{ row.customer }}", amount: "{{ row.amount }}"}
    confirm: {tool: find_invoice, arguments: {customer: "{{ row.customer }}"}, found: result.invoice is not none}
    timeout: 10s
