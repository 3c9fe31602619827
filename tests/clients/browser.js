// Opens the dashboard in Chromium for one scenario: node SCRIPT SCENARIO URL EXPECTED_JSON

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { existsSync } from "node:fs";
import { delimiter, join } from "node:path";

import { chromium } from "playwright-core";

const [scenario, address, expected] = process.argv.slice(2);
export const url = address;

function findBrowser() {
  const folders = process.env.PATH.split(delimiter);
  const names = ["chromium", "chromium-browser", "google-chrome"];
  const paths = names.flatMap((name) => folders.map((folder) => join(folder, name)));
  const found = process.env.CHROMIUM ?? paths.find(existsSync);
  return found ?? assert.fail("Chromium is missing; run tests/clients/install.sh");
}

// Tells the monitor of tool calls, as a host's hooks do.
export function hooks(session_id, calls) {
  const payload = ([tool_name, file_path, hook_event_name = "PostToolUse"]) =>
    JSON.stringify({ hook_event_name, session_id, tool_name, tool_input: { file_path } });
  execFileSync("health-monitor-mcp", ["record"], { input: calls.map(payload).join("\n") });
}

export const hook = (session, ...call) => hooks(session, [call]);

export async function signIn(page, token) {
  await page.getByLabel("Token", { exact: true }).fill(token);
  await page.keyboard.press("Enter");
}

export async function drive(scenarios) {
  const browser = await chromium.launch({ executablePath: findBrowser(), args: ["--disable-gpu", "--disable-quic"] });
  try {
    const page = await browser.newPage({ colorScheme: "light", hasTouch: true, timezoneId: "Asia/Kathmandu", locale: "en-GB" });
    const mishaps = [];
    page.on("pageerror", (error) => mishaps.push(error.message));
    page.on("dialog", (dialog) => mishaps.push(`a dialog: ${dialog.message()}`));
    page.on("request", (request) => request.url().startsWith(url) || mishaps.push(request.url()));
    // A breach of the content security policy shows here. A 401 or a lost connection is on purpose.
    page.on("console", (message) => /401|DISCONNECTED/.test(message.text()) || mishaps.push(message.text()));

    await page.goto(url);
    await scenarios[scenario](page, JSON.parse(expected));
    assert.deepEqual(mishaps, []);
  } finally {
    await browser.close();
  }
}
