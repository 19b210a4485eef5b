# chainstay run flows/agent.yaml -i file=README.md
name: agent_example
description: Claude reads a file through an MCP server and sums it up as data. Needs Node and ANTHROPIC_API_KEY.
inputs:
  file: {type: string, default: README.md}
connections:
  files:
    command: npx
    args: [-y, "@modelcontextprotocol/server-filesystem", .]
    tools: [read_text_file, list_directory, list_allowed_directories]
steps:
  - id: review
    type: agent
    connections: [files]
    prompt: "Summarise {{ input.file }} in one sentence, and count the words of its first paragraph."
    tools:
      - id: count_words
        type: script
        description: Counts the words in a text.
        inputs: {text: {type: string}}
        javascript: return text.split(/\s+/).filter(Boolean).length
    output_schema:
      type: object
      properties: {summary: {type: string}, words: {type: integer, minimum: 0}}
      required: [summary, words]
output: "{{ steps.review.data }}"
