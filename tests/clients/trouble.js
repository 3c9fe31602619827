// The dashboard while something is wrong.

import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";

import { drive } from "./browser.js";

await drive({
  // The test mends the provider once the file `seen` exists.
  async outage(page, { cause }) {
    const alert = page.locator("#alerts .alert", { hasText: cause });
    await alert.waitFor({ timeout: 10_000 });
    assert.doesNotMatch(await alert.textContent(), /wrong key/);
    writeFileSync("seen", "");
    await page.locator("#alerts .alert").first().waitFor({ state: "detached", timeout: 30_000 });
  },

  async losses(page, { failed, expired }) {
    const job = (id) => page.locator("#jobs li", { hasText: id });
    await job(failed).filter({ hasText: /199 done, 1 failed of 200.*1 refused.*refused the content/ }).waitFor();
    await job(expired).filter({ hasText: /20 done, 80 expired of 100.*80 expired/ }).waitFor();
    await page.locator("#figures", { hasText: "219 done, 1 failed, 80 more expired" }).waitFor();
    assert.doesNotMatch(await page.content(), /question \d/);
  },

  async paused(page) {
    await page.locator("#now", { hasText: /5 paused.*0 of 1 in flight.*(59|60) of 60 left/ }).waitFor();
    await page.locator("#jobs .badge", { hasText: "Paused" }).waitFor();
    await page.locator("#alerts", { hasText: "batcher-mcp jobs resume" }).waitFor();
  },

  async deferred(page) {
    await page.locator("#jobs", { hasText: /at the batch tier.*batch_0 in progress: 2 of 4 requests/ }).waitFor();
    await page.locator("#now", { hasText: "80 at the provider" }).waitFor();
    assert.equal(await page.locator("#alerts .alert").count(), 0);
  },

  async frozen(page, { pid }) {
    await page.getByText("Live", { exact: true }).waitFor();
    process.kill(pid, "SIGSTOP");
    try {
      await page.getByText("The monitor does not answer").waitFor({ timeout: 5000 });
    } finally {
      process.kill(pid, "SIGCONT");
    }
    await page.getByText("Live", { exact: true }).waitFor();
  },
});
