# chainstay run flows/ask_claude.yaml -i question="How does replay work in temporalio/sdk-python?"
description: Ask Claude about a public repository. Anthropic's connector calls the MCP server. Needs ANTHROPIC_API_KEY.
inputs:
  question: {type: string, default: "How does temporalio/sdk-python keep workflows deterministic?"}
steps:
  - id: answer
    type: mcp_message
    prompt: "{{ input.question }}"
    servers:
      - name: deepwiki
        url: https://mcp.deepwiki.com/mcp
        tool_configuration: {allowed_tools: [read_wiki_structure, ask_question]}
        read_only: ["*"]
output: "{{ steps.answer.text }}"
