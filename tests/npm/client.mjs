// Lists a stdio server's tools and calls one with the TypeScript SDK: client.mjs TOOL ARGUMENTS COMMAND...
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StdioClientTransport } from "@modelcontextprotocol/sdk/client/stdio.js";

const [name, given, command, ...args] = process.argv.slice(2);
const client = new Client({ name: "test", version: "1" });
const errors = [];
client.onerror = (error) => errors.push(String(error)); // Such as a line on standard output that is no message.
await client.connect(new StdioClientTransport({ command, args, env: process.env }));
const { tools } = await client.listTools();
const result = await client.callTool({ name, arguments: JSON.parse(given) });
console.log(JSON.stringify({ tools, result, errors }));
await client.close();
