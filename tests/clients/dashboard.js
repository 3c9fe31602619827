// The dashboard while all is well.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";

import { drive, hook, signIn } from "./browser.js";

// Every figure in `area` must be the tool's, to the precision that it is shown with.
async function assertShows(area, metrics) {
  const cells = await area
    .locator("[data-metric]")
    .evaluateAll((cells) => cells.map((cell) => [cell.dataset.metric, cell.textContent]));
  assert.ok(cells.length >= 8, `only ${cells.length} figures`);
  for (const [name, text] of cells) {
    if (metrics[name] === undefined) {
      assert.doesNotMatch(text, /\d/, `${name} is unknown`);
      continue;
    }
    const digits = text.replace(/[$,%]/g, "");
    const value = metrics[name] * (name === "audit_agreement" ? 100 : 1);
    assert.equal(digits, value.toFixed(digits.split(".")[1]?.length ?? 0), name);
  }
}

await drive({
  async figures(page, { metrics, hostile }) {
    const totals = page.getByRole("region", { name: "Totals" });
    await page.getByText("Queues: 1 task").waitFor();
    await assertShows(totals, metrics.total);
    for (const company of metrics.companies) {
      await assertShows(page.locator("tr.company", { hasText: company.company }), company);
    }

    for (const area of ["#company", "#group", "#companies", "#alerts", "#now", "#timeline"]) {
      await page.locator(area, { hasText: hostile }).waitFor();
    }
    assert.equal(await page.locator("main img").count(), 0);

    const batch = page.getByRole("button", { name: "8 submit_prompt calls" });
    await batch.press("Enter");
    await page.locator(".calls li").nth(7).waitFor();
    assert.equal(await batch.getAttribute("aria-expanded"), "true");
    await page.keyboard.press("Space");
    await page.locator(".calls").waitFor({ state: "detached" });

    await page.getByLabel("Company", { exact: true }).selectOption("acme");
    await page.locator("tr.company", { hasText: hostile }).waitFor({ state: "detached" });
    await assertShows(totals, metrics.companies.find(({ company }) => company === "acme"));
    await page.locator("#requests-chart").press("End");
    await page.locator("#requests-chart", { hasText: "1 made7 avoided" }).waitFor();

    const background = () => page.evaluate(() => getComputedStyle(document.body).backgroundColor);
    const light = await background();
    await page.emulateMedia({ colorScheme: "dark" });
    assert.notEqual(await background(), light);
    await page.setViewportSize({ width: 360, height: 740 });
    assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), 360);
  },

  async live(page) {
    await page.getByText("batcher-mcp run prompts.txt").waitFor();
    execFileSync("batcher-mcp", ["run", "prompts.txt"], { stdio: "ignore" });
    await page.locator("#figures [data-metric=task_count]", { hasText: "3" }).waitFor();
    assert.equal(await page.getByText("No finished tasks yet").isVisible(), false);

    for (const name of "abcde") hook("s", "Read", name);
    await page.getByRole("button", { name: "5 Read calls" }).focus();
    hook("s", "Read", "missing.txt", "PostToolUseFailure");
    await page.locator("button:focus", { hasText: /6 Read calls.*1 failed/ }).waitFor();
    await page.getByText("missing.txt").waitFor();

    await page.context().setOffline(true);
    await page.getByText("The monitor does not answer").waitFor();
    await page.context().setOffline(false);
    await page.getByText("Live", { exact: true }).waitFor();
  },

  async token(page, { metrics, token }) {
    await signIn(page, "wrong");
    await page.getByText("No company has that token").waitFor();
    await signIn(page, token);

    await page.getByText("Signed in as acme").waitFor();
    await page.getByRole("button", { name: "8 submit_prompt calls" }).waitFor();
    await assertShows(page.locator("#figures"), metrics.companies.find(({ company }) => company === "acme"));
    assert.doesNotMatch(await page.content(), /onerror/);
    assert.ok(!page.url().includes(token));

    await page.getByRole("button", { name: "Sign out" }).click();
    await page.getByLabel("Token", { exact: true }).waitFor();
    assert.doesNotMatch(await page.content(), /acme/);
  },
});
