// What the dashboard says of jobs, and of what to do about them.

import assert from "node:assert/strict";
import { execSync } from "node:child_process";
import { writeFileSync } from "node:fs";

import { drive, signIn, url } from "./browser.js";

const amounts = (text) => [...text.matchAll(/\$([\d.]*\d)/g)].map(([, usd]) => Number(usd));

// As in another shell, which has none of the server's variables.
function paste(command) {
  const { PATH, HOME, BATCHER_DATABASE_URL } = process.env;
  execSync(command, { cwd: "/", env: { PATH, HOME, BATCHER_DATABASE_URL }, stdio: "pipe" });
}

await drive({
  async guarantee(page) {
    const text = /Guarantee of 95%: with 95% confidence, at least 9\d.*by scripted alone.*saved.*by classifier: .* saved/;
    await page.locator("#jobs", { hasText: text }).waitFor();
  },

  async checking(page) {
    await page.locator("#jobs", { hasText: /Running.*audit [1-9]/ }).waitFor();
    await page.locator("#figures .bad").first().waitFor();
    assert.equal(await page.locator("#alerts .alert").count(), 0);
  },

  async uncollected(page, { paid }) {
    const alert = page.locator("#alerts .alert", { hasText: "waits to be collected" });
    paste(await alert.locator("code").textContent());
    await alert.waitFor({ state: "detached" });
    const job = page.locator("#jobs .note", { hasText: /paid, against .* alone: .* saved \(.* by batching, .* by the cheaper tier\)/ });
    const [cost, alone, saved, batching, tier] = amounts(await job.textContent());
    for (const difference of [cost + saved - alone, batching + tier - saved, tier - cost]) assert.ok(Math.abs(difference) < 0.011);
    assert.ok(cost > paid);
    await page.locator("#figures .card", { hasText: `Cost saved$${saved.toFixed(2)}` }).waitFor();
  },

  // The test mends the provider once the file `seen` exists.
  async retry(page, { since }) {
    const alert = page.locator("#alerts .alert", { hasText: "billing reasons" }).first();
    const local = await page.evaluate((at) => new Date(at).toTimeString().slice(0, 8), since);
    assert.notEqual(local, since.slice(11, 19));
    await page.locator("#alerts", { hasText: `Since ${local}` }).waitFor();
    const command = await page.locator("#alerts code", { hasText: "jobs retry" }).first().textContent();
    writeFileSync("seen", "");
    paste(command);
    await alert.waitFor({ state: "detached" });
  },

  async holder(page, { token, folder }) {
    await signIn(page, token);
    await page.locator("#alerts", { hasText: /jobs retry/ }).waitFor();
    await page.locator("#alerts", { hasText: /`?keyless`? cannot be used/ }).waitFor();
    assert.ok(!(await page.content()).includes(folder));
    await page.getByRole("button", { name: "Sign out" }).click();
    await page.getByLabel("Token", { exact: true }).waitFor();
    assert.doesNotMatch((await page.content()) + page.url(), /acme|jobs retry/);
  },

  async paging(page, { failed }) {
    const [job, older] = [page.locator("#jobs li", { hasText: failed }).first(), page.getByRole("button", { name: "Older jobs" })];
    await older.waitFor();
    assert.equal(await job.count(), 0);
    await older.click();
    await job.waitFor();
    assert.equal(await page.evaluate(() => document.activeElement.textContent), "Newer jobs");

    await page.getByLabel("Outcome").selectOption("failed");
    await page.locator(".jobs > li").nth(1).waitFor({ state: "detached" });
    await job.waitFor();
    await page.goto(`${url}/#search=${failed}`);
    await page.reload();
    await job.waitFor();
    assert.equal(await page.locator(".jobs > li").count(), 1);
  },

  // The test throttles in bursts from when the file `seen` exists, and then stops.
  async bursts(page) {
    const alert = page.locator("#alerts .alert", { hasText: "HTTP 429" });
    await page.getByText("Live", { exact: true }).waitFor();
    writeFileSync("seen", "");
    await alert.waitFor();
    await alert.waitFor({ state: "detached", timeout: 50_000 });
    writeFileSync("cleared", "");
  },
});
