# Reads the Markdown files in a folder, and writes word-counts.txt beside them. It needs Node, for npx.
#   FILES_DIR=docs chainstay run flows/files.yaml
description: Count the words in a folder's Markdown files, and write a report there.
connections:
  files:
    command: npx
    args: [-y, "@modelcontextprotocol/server-filesystem@2026.8.31", "${FILES_DIR:-.}"]
    timeout: 2m  # npx downloads the server the first time.
    tools: [list_directory, read_text_file, write_file]
    writes: allow
steps:
  - id: list
    type: mcp_call
    connection: files
    tool: list_directory
    arguments: {path: .}
    select: content
  - id: markdown
    type: script
    with: {listing: "{{ steps.list.result }}"}
    javascript: |
      return [...listing.matchAll(/^\[FILE\] (.+\.md)$/gm)].map((match) => ({name: match[1]}));
  - id: read
    type: mcp_call
    connection: files
    tool: read_text_file
    for_each: "{{ steps.markdown.result }}"
    arguments: {path: "./{{ row.name }}"}
  - id: count
    type: script
    with: {files: "{{ steps.read.rows }}"}
    javascript: |
      const counts = files.map(({name, content}) => ({name, words: (content.match(/\S+/g) ?? []).length}));
      return counts.sort((a, b) => b.words - a.words);
  - id: report
    type: mcp_call
    connection: files
    tool: write_file
    arguments:
      path: word-counts.txt
      content: "{% for file in steps.count.result %}{{ file.words }}\t{{ file.name }}\n{% endfor %}"
output: "{{ steps.count.result }}"
