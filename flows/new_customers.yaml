# A messy sheet, a database and a report, with no JavaScript. Needs uv, for the SQLite server.
#   chainstay run flows/new_customers.yaml --input '{"sheet": "customers.xlsx"}'
# The sheet has the columns Name, Email, Region and Revenue. crm.db has the table
#   customers (id integer primary key, email text unique, name text, region text).
description: Clean a customer sheet, add the customers that the database lacks, and total them all by region.
inputs:
  sheet: {type: string, default: customers.xlsx}
connections:
  crm:
    command: uvx
    args: [--with, mcp==1.9.4, --with, pydantic==2.11.7, mcp-server-sqlite==2025.4.25, --db-path, crm.db]
    read_only: [read_query]
    fail_when: "{{ text.startswith(('Error', 'Database error')) }}"   # This server does not flag its errors.
steps:
  - id: sheet
    type: read_table
    path: "{{ input.sheet }}"
    columns: {Revenue: number}
  - id: clean
    type: sql
    tables: {sheet: "{{ steps.sheet.rows }}"}
    query: |
      WITH tidy AS (
        SELECT row_number() OVER () AS line,
               lower(trim(email)) AS email,
               nullif(regexp_replace(trim(name), '\s+', ' ', 'g'), '') AS name,
               nullif(upper(trim(region)), '') AS region,
               revenue
        FROM sheet
      )
      -- Lines with no address are left out. A customer who is listed twice keeps the last value that was filled in.
      SELECT email, arg_max(name, line) AS name, coalesce(arg_max(region, line), 'UNKNOWN') AS region,
             coalesce(arg_max(revenue, line), 0) AS revenue
      FROM tidy WHERE email LIKE '_%@_%._%' GROUP BY email ORDER BY email
  - id: lookup
    type: mcp_call
    connection: crm
    tool: read_query
    for_each: "{{ steps.clean.rows }}"
    arguments:
      # The server takes no parameters, so each quote in a value is doubled.
      query: "SELECT count(*) AS known FROM customers WHERE email = '{{ row.email | replace(\"'\", \"''\") }}'"
    into: found
  - id: customers
    type: sql
    tables: {clean: "{{ steps.clean.rows }}", lookup: "{{ steps.lookup.rows }}"}
    query: |
      -- The server answers with the text [{'known': 1}].
      SELECT clean.*, regexp_extract(found, '\d+')::INTEGER = 0 AS is_new
      FROM clean JOIN lookup USING (email) ORDER BY email
  - id: add
    type: mcp_call
    connection: crm
    tool: write_query
    for_each: "{{ steps.customers.rows }}"
    keep: "{{ row.is_new }}"
    rows_per_call: 100
    once: "{{ row.email }}"
    arguments:
      query: >-
        INSERT INTO customers (email, name, region)
        SELECT value ->> 'email', value ->> 'name', value ->> 'region'
        FROM json_each('{{ chunk | tojson | replace("'", "''") }}')
  - id: totals
    type: sql
    tables: {customers: "{{ steps.customers.rows }}"}
    query: |
      SELECT region, count(*) AS customers, count(*) FILTER (is_new) AS new, sum(revenue) AS revenue
      FROM customers GROUP BY region ORDER BY region
  - id: workbook
    type: write_table
    path: regions.xlsx
    rows: "{{ steps.totals.rows }}"
output:
  added: "{{ steps.add.succeeded }}"
  regions: "{{ steps.totals.rows }}"
  workbook: "{{ steps.workbook.path }}"
