// The timeline, latest first. A collapsed item opens to its calls, and shows its failures unopened.

import { h } from "./dom.js";
import { count, moment, number, span } from "./format.js";

const BATCH = "batch:";

export function sessionChoices(sessions) {
  const label = ({ session, calls, failed, last_at }) =>
    `${moment(last_at)} · ${session} (${count(calls, "call")}${failed ? `, ${number(failed)} failed` : ""})`;
  return [["", "Latest session"], ...sessions.map((one) => [one.session, label(one)])];
}

// `wanted` is the session that the reader chose, and `newer` one that has been active since this one.
export function timeline(page, { isLatest, wanted, newer }) {
  if (page.session === undefined && wanted) {
    return h("p", { class: "note" }, "No session ", h("bdi", {}, wanted), " is kept. Choose another above.");
  }
  if (page.items.length === 0 && isLatest) {
    return h("p", { class: "note" },
      "The batcher’s tool calls appear here. To add an agent’s own, make ",
      h("code", {}, "health-monitor-mcp record"),
      " its hook, or pipe its ACP stream into that command.",
    );
  }
  const turn = (before, label) => h("button", { "data-before": before }, label);
  return [
    h("div", { class: "line session" },
      h("p", { class: "note" }, "Session ", h("bdi", {}, page.session)),
      newer && h("button", { "data-latest": "" }, "Show a newer one"),
    ),
    h("ol", { class: "timeline", tabindex: 0, "aria-label": "Calls, latest first" }, page.items.toReversed().map(item)),
    h("div", { class: "filters" },
      page.next_before !== undefined && turn(page.next_before, "Earlier"),
      !isLatest && turn("", "Back to the latest"),
      page.calls_dropped && h("span", { class: "note" }, `The first ${number(page.calls_dropped)} calls are no longer kept.`),
    ),
  ];
}

function item({ id, tool, description, failed, running, at, duration_ms, failures = [], calls, calls_omitted }) {
  if (!tool.startsWith(BATCH)) {
    const status = failed ? "failed" : running ? "running" : "ok";
    const summary = description === tool ? "" : description;
    return h("li", { "data-key": id }, call({ summary, status, at, duration_ms }, tool));
  }
  const shown = calls ?? failures;
  return h("li", { "data-key": id },
    h("button", { class: "row batch", "data-item": id, "aria-expanded": String(calls !== undefined) },
      time(at),
      h("span", { class: "what" }, h("strong", {}, description)),
      h("span", {},
        failed > 0 && h("span", { class: "badge failed" }, `${number(failed)} failed`),
        running > 0 && h("span", { class: "badge running" }, `${number(running)} running`),
      ),
    ),
    shown.length > 0 &&
      h("ol", { class: "calls" }, shown.toReversed().map((one) => h("li", {}, call(one)))),
    calls_omitted && h("p", { class: "note calls" }, `And ${count(calls_omitted, "more call")}.`),
  );
}

function call({ summary, status, at, duration_ms }, tool) {
  const outcome = status === "ok"
    ? h("span", { class: "note" }, duration_ms > 0 && span(duration_ms))
    : h("span", { class: `badge ${status}` }, status);
  const what = [tool && h("strong", {}, tool), tool && " ", h("bdi", {}, summary)];
  return h("div", { class: "row" }, time(at), h("span", { class: "what" }, what), outcome);
}

const time = (at) => h("time", { class: "note", datetime: new Date(at).toISOString() }, moment(at, { seconds: true }));
