// Submits each argument as a prompt, flushes, and prints what both servers then say.
//
// Usage: main_job.js sdk|client PROMPT...   (the SDK's first and second major version)

import assert from "node:assert";
import { setTimeout as sleep } from "node:timers/promises";

const [library, ...prompts] = process.argv.slice(2);
const modules = {
  sdk: ["@modelcontextprotocol/sdk/client/index.js", "@modelcontextprotocol/sdk/client/stdio.js"],
  client: ["@modelcontextprotocol/client", "@modelcontextprotocol/client/stdio"],
}[library];
const { Client } = await import(modules[0]);
const { StdioClientTransport } = await import(modules[1]);

let revision;

async function connect(command) {
  const transport = new StdioClientTransport({ command, env: process.env });
  // The first version tells only its transport which revision was agreed.
  transport.setProtocolVersion = (agreed) => (revision = agreed);
  const options = { versionNegotiation: { mode: "auto" } };
  const server = new Client({ name: "outside-client", version: "1" }, options);
  await server.connect(transport);
  await server.listTools();
  return server;
}

async function call(server, name, args = {}) {
  const result = await server.callTool({ name, arguments: args });
  assert(!result.isError, JSON.stringify(result.content));
  return result.structuredContent;
}

const monitor = await connect("health-monitor-mcp");
const batcher = await connect("batcher-mcp");
for (const prompt of prompts) {
  await call(batcher, "submit_prompt", { prompt, group: "six" });
}
const flushed = await call(batcher, "flush_group", { group: "six" });

// The monitor hears of a task shortly after it ends.
let total;
for (let tries = 0; tries < 300 && total?.task_count !== prompts.length; tries++) {
  await sleep(100);
  ({ total } = await call(monitor, "aggregate_company_metrics"));
}
console.log(JSON.stringify({ revision, flushed, total }));
await Promise.all([batcher.close(), monitor.close()]);
