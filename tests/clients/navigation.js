// Finding one's way about the dashboard. Company `cN` has finished N + 1 tasks in each of its groups.

import assert from "node:assert/strict";

import { drive, hook, hooks, signIn, url } from "./browser.js";

const tasks = (page, count) => page.locator("#figures [data-metric=task_count]").getByText(String(count), { exact: true });
const chosen = (page, label) => page.getByLabel(label, { exact: true }).inputValue();
const refreshed = async (page) => {
  for (const _ of [1, 2]) await page.waitForResponse(/dashboard\/sessions/);
};

await drive({
  async bookmarks(page) {
    await page.goto(`${url}/#company=c1`);
    await tasks(page, 4).waitFor();

    // While the next company's figures are on their way, the last one's must not be in view.
    let release;
    const released = new Promise((resolve) => (release = resolve));
    await page.route(/company=c2/, (route) => released.then(() => route.continue()));
    await page.goto(`${url}/#company=c2&timeframe=last_day&group==red`);
    await page.locator("#figures").waitFor({ state: "hidden" });
    release();
    await tasks(page, 6).waitFor();
    assert.deepEqual(
      [await chosen(page, "Company"), await chosen(page, "Timeframe"), await chosen(page, "Group")],
      ["c2", "last_day", "=red"],
    );

    await page.goto(`${url}/#company=c3&timeframe=yesterday`);
    await page.getByText("“yesterday”, which does not exist").waitFor();
    await tasks(page, 8).waitFor();
    await page.getByLabel("Timeframe").selectOption("last_hour");
    await page.locator("#notice").waitFor({ state: "hidden" });
  },

  async signingIn(page, { token, session }) {
    await page.goto(`${url}/#company=c1&group==red&session=${session}`);
    await page.reload();
    await signIn(page, token);
    await tasks(page, 4).waitFor();
    assert.deepEqual([await chosen(page, "Group"), await chosen(page, "Session")], ["=red", session]);

    await page.goto(`${url}/#company=c2&group==red`);
    await page.getByText("This link is for the company “c2”. You are signed in as “c1”").waitFor();
    await tasks(page, 4).waitFor();
    await page.getByLabel("Group", { exact: true }).selectOption("=blue");
    await page.locator("#notice").waitFor({ state: "hidden" });
  },

  async table(page) {
    const names = () => page.locator("tr.company th").allTextContents();
    const upwards = Array.from({ length: 10 }, (_, index) => `c${index}`);
    const heading = page.locator("#companies").getByRole("button", { name: "Tasks", exact: true });
    await heading.waitFor();
    assert.deepEqual(await names(), upwards);
    await heading.click();
    await refreshed(page);
    assert.ok(await heading.evaluate((button) => button === document.activeElement));
    await page.reload();
    await heading.waitFor();
    assert.deepEqual(await names(), upwards.toReversed());

    const isInView = (button) => {
      const { x, y, width, height } = button.getBoundingClientRect();
      return document.elementFromPoint(x + width / 2, y + height / 2) === button;
    };
    for (const width of [1280, 360]) {
      await page.setViewportSize({ width, height: 600 });
      await page.locator("tr.group").last().evaluate((row) => row.scrollIntoView({ block: "end" }));
      assert.ok(await heading.evaluate(isInView), `at ${width} px`);
    }

    await page.locator("#requests-chart rect.spent").last().tap();
    await refreshed(page);
    assert.match(await page.locator("#requests-chart figcaption").textContent(), /[1-9]\d* made/);
  },

  async sessions(page) {
    for (let index = 0; index < 25; index++) hook(`old-${index}`, "Read", "a");
    hook("first", "Read", "a");
    await page.reload();
    const shown = page.locator("#timeline .session bdi");
    await shown.getByText("first").waitFor();
    hook("second", "Read", "b");
    await page.getByRole("button", { name: "Show a newer one" }).waitFor();
    assert.equal(await shown.textContent(), "first");

    const choices = await page.locator("#session option").allTextContents();
    assert.equal(choices.filter((label) => /\d:\d\d.* · .*1 call/.test(label)).length, 27);
    await page.getByLabel("Session").selectOption("old-0");
    await shown.getByText("old-0").waitFor();
  },

  async timeline(page) {
    hooks("s", Array.from({ length: 21 * 5 }, (_, call) => [Math.floor(call / 5) % 2 ? "Read" : "Grep", "a"]));
    const closed = page.locator(".batch[aria-expanded=false]");
    await closed.nth(20).waitFor();
    for (let opened = 0; opened < 21; opened++) {
      await closed.first().click();
      await page.locator(".batch[aria-expanded=true]").nth(opened).waitFor();
    }
    await refreshed(page);
    assert.equal(await page.locator(".calls li").count(), 105);

    hooks("s", Array.from({ length: 300 }, (_, item) => [`Single${item}`, "a"]));
    await page.getByText("Single299").waitFor();
    const list = page.locator(".timeline");
    await list.evaluate((list) => list.scrollTo(0, 400));
    await page.getByRole("button", { name: "Earlier" }).click();
    await page.getByRole("button", { name: "Back to the latest" }).waitFor();
    assert.equal(await list.evaluate((list) => list.scrollTop), 0);
  },
});
