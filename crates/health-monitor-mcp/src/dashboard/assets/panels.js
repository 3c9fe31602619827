// The alerts, the figures, the table of companies, and how things stand now.

import { h, prose } from "./dom.js";
import { count, dollars, groupName, moment, money, number, percent, span } from "./format.js";

// How each metric is written. One that the monitor leaves out is unknown, which is not zero.
const METRICS = {
  task_count: ["Tasks", number],
  tokens_saved_via_batching: ["Tokens saved", number],
  total_tokens: ["Tokens used", number],
  requests_saved: ["Requests avoided", number],
  requests_total: ["Requests made", number],
  estimated_savings_usd: ["Cost saved", dollars],
  estimated_cost_usd: ["Paid", dollars],
  batched_prompts_total: ["Batched", number],
  success_rate: ["Success", percent],
  audit_agreement: ["Audit agreement", (share) => percent(100 * share)],
};

function metric(metrics, name, unknown = "–") {
  const value = name === "success_rate" && metrics.task_count === 0 ? undefined : metrics[name];
  const tone = value === undefined ? "unknown" : value < 0 && "bad";
  const text = value === undefined ? unknown : METRICS[name][1](value);
  // An agreement means nothing without its count.
  const checked = name === "audit_agreement" && value !== undefined && ` of ${number(metrics.audit_checked)}`;
  const expired = name === "success_rate" && metrics.tasks_expired > 0
    && h("span", { class: "bad" }, ` (${number(metrics.tasks_expired)} expired)`);
  return [h("span", { class: tone, "data-metric": name }, text), checked, expired];
}

// The same metrics, with the whole saving in place of that by batching.
const whole = (metrics) => ({ ...metrics, estimated_savings_usd: money(metrics)?.saved });

const more = (omitted, noun) => omitted > 0 && h("p", { class: "note" }, `And ${count(omitted, `more ${noun}`)}.`);

export function alerts(health) {
  const alert = ({ severity, company, message, remedy }) =>
    h("div", { class: `alert ${severity}` },
      h("p", {},
        h("strong", {}, severity === "error" ? "Error" : "Warning"),
        company && h("bdi", { class: "tag" }, company),
        prose(message),
      ),
      h("p", { class: "note" }, prose(remedy)),
    );
  return [health.alerts.map(alert), more(health.omitted?.alerts, "alert")];
}

export function figures(metrics) {
  const [total, bill] = [whole(metrics), money(metrics, "batching and plans")];
  const figure = (name, note, unknown) =>
    h("div", { class: "card" },
      h("dt", {}, METRICS[name][0]),
      h("dd", { class: "value" }, metric(total, name, unknown)),
      h("dd", { class: "note" }, note),
    );
  const of = (name) => metric(total, name);
  const known = (name) => total[name] !== undefined;
  const estimated = known("unreported_tokens") && `, and about ${number(total.unreported_tokens)} unreported`;
  const deduped = known("deduplicated_tasks")
    && `. Dedupe answered ${number(total.deduplicated_tasks)}, and saved ${count(total.tokens_saved_via_dedupe, "token")} besides`;
  const byPlan = [["cheaper", "Cheaper models"], ["classifier", "Classifiers"]]
    .filter(([plan]) => known(`${plan}_tasks`))
    .map(([plan, who]) => `. ${who} answered ${number(total[`${plan}_tasks`])}${known(`${plan}_savings_usd`)
      ? `, for ${dollars(total[`${plan}_savings_usd`])} of the saving` : ""}`);
  const against = bill && ` paid, against ${dollars(bill.alone)} alone${bill.parts && `. Saved ${bill.parts}`}`;
  const losses = [["tasks_failed", "failed"], ["tasks_expired", "more expired"]]
    .filter(([name]) => known(name))
    .map(([name, what]) => [", ", h("span", { class: "bad" }, `${number(total[name])} ${what}`)]);
  // Expired tasks are no part of the rate, which would then read as if all were well.
  const done = known("tasks_expired")
    ? `${number(total.task_count - (total.tasks_failed ?? 0))} done`
    : total.task_count > 0 ? [of("success_rate"), " succeeded"] : "None has finished";
  const unpriced = total.requests_total > 0 ? prose("Give each provider a `price`") : "No requests";
  return [
    figure("tokens_saved_via_batching", [of("total_tokens"), " used", estimated]),
    figure("requests_saved", [of("requests_total"), " made"]),
    figure("estimated_savings_usd", bill ? [of("estimated_cost_usd"), against] : unpriced, "Unknown"),
    figure("task_count", [done, losses, byPlan, deduped]),
    figure("audit_agreement", known("audit_agreement") ? "checked answers equalled asking alone" : "0 checked"),
  ];
}

// `order` says by which of a row's fields. Unknown figures come last either way.
function sorted(rows, { by, isDescending }) {
  const sign = isDescending ? -1 : 1;
  const compare = (a, b) =>
    (a === undefined) - (b === undefined) || sign * (typeof a === "string" ? a.localeCompare(b) : a - b || 0);
  return rows.map(whole).toSorted((a, b) => compare(a[by], b[by]));
}

export function companies(companies, groups, order) {
  if (companies.length === 0) return h("p", { class: "note" }, "No task has finished in this timeframe.");
  const names = Object.keys(METRICS);
  const row = (kind, name, metrics) =>
    h("tr", { class: kind },
      h("th", { scope: "row" }, h("bdi", {}, name)),
      names.map((name) => h("td", {}, metric(metrics, name, name.endsWith("_usd") ? "unknown" : "–"))),
    );
  const body = (company) => {
    const own = sorted(groups.filter((group) => group.company === company.company), order);
    const named = own.some(({ group }) => group) ? own : [];
    return h("tbody", {},
      row("company", company.company, company),
      named.map((group) => row("group", groupName(group.group), group)),
    );
  };
  const heading = (name) =>
    h("th", { scope: "col", "aria-sort": name === order.by && (order.isDescending ? "descending" : "ascending") },
      h("button", { "data-sort": name }, METRICS[name]?.[0] ?? "Company"),
    );
  return h("table", {},
    h("thead", {}, h("tr", {}, ["company", ...names].map(heading))),
    sorted(companies, order).map(body),
  );
}

export function now(health) {
  const { snapshot, omitted = {} } = health;
  const part = (title, list, entry, noun) =>
    list.length > 0 && [h("h3", {}, title), h("ul", { class: "entries" }, list.map(entry)), more(omitted[`${noun}s`], noun)];
  return [
    h("header", {},
      h("h2", { id: "now-title" }, "Queues and credits"),
      h("p", { class: snapshot?.stale && "bad" }, freshness(snapshot)),
    ),
    !snapshot && h("p", { class: "note" }, "What is waiting, and what each provider still allows, appears here."),
    flow(health),
    h("div", { class: snapshot?.stale && "stale" },
      part(`Queues: ${count(health.queue_depth, "task")}`, health.queues, queue, "queue") ||
        (snapshot && [h("h3", {}, "Queues"), h("p", { class: "note" }, "Nothing is waiting.")]),
      part("Providers", health.providers, provider, "provider"),
      part("Daily budgets", health.budgets, budget, "budget"),
      part("Schedules", health.schedules, schedule, "schedule"),
    ),
  ];
}

function freshness(snapshot) {
  if (!snapshot) return "No batcher has reported yet";
  if (snapshot.stale) return `Stale: last reported ${span(snapshot.age_ms)} ago`;
  return snapshot.age_ms < 10_000 ? "Reported just now" : `Last reported ${span(snapshot.age_ms)} ago`;
}

function flow(health) {
  if (health.requests_total === 0) return null;
  const fact = (name, value, note) =>
    h("div", {}, h("dt", {}, name), h("dd", {}, value), h("dd", { class: "note" }, note));
  const spread = (name, of) => (of ? fact(name, span(of.p50), `p95 ${span(of.p95)}`) : fact(name, "–"));
  return h("dl", { class: "flow" },
    spread("Median wait", health.queue_wait_ms),
    spread("Median reply", health.latency_ms),
    fact("Batch fill", `${Math.floor(health.batch_fill)}%`, `${health.avg_batch_size} a request`),
    fact("Retries", number(health.retries), `${number(health.throttled)} throttled`),
  );
}

const entry = (name, aside, ...details) =>
  h("li", {}, h("div", { class: "line" }, h("span", {}, name), h("span", { class: "note" }, aside)), details);

const gauge = (label, value, max, text, tone) =>
  h("div", { class: "gauge" },
    h("span", { class: "note" }, label),
    max === undefined ? h("span", {}) : h("progress", { class: tone, value, max, "aria-label": label }),
    h("span", { class: "note" }, text),
  );

function queue({ company, group, pending, paused, at_provider, oldest_ms, window_closes_in_ms }) {
  const facts = [
    count(pending, "task"),
    paused > 0 && `${number(paused)} paused`,
    at_provider > 0 && `${number(at_provider)} at the provider`,
    paused < pending && `oldest ${span(oldest_ms)}`,
    window_closes_in_ms !== undefined && `leaves in ${span(window_closes_in_ms)}`,
  ];
  return entry([h("bdi", { class: "tag" }, company), h("bdi", {}, groupName(group))], facts.filter(Boolean).join(" · "));
}

function provider({ name, model, in_flight, max_concurrent, credits, paused_for_ms, waiting_reason, trouble, error }) {
  const state = paused_for_ms ? `Paused for ${span(paused_for_ms)}` : (waiting_reason ?? trouble?.cause);
  const credit = ([meter, { available, limit }]) => {
    const text = limit === undefined ? number(available) : `${number(available)} of ${number(limit)}`;
    return gauge(meter.replace("_", " "), available, limit, `${text} left`);
  };
  return entry(
    [h("bdi", {}, name), " ", h("bdi", { class: "note" }, model)],
    max_concurrent > 0 && `${in_flight} of ${max_concurrent} in flight`,
    Object.entries(credits).map(credit),
    state && h("p", { class: "note" }, prose(state)),
    error && h("p", { class: "bad" }, prose(error)),
  );
}

function budget({ company, daily_tokens, used_today, daily_usd, used_today_usd }) {
  const meter = (label, daily, used, format) => {
    const left = Math.max(daily - used, 0);
    return daily !== undefined && gauge(label, left, daily, `${format(left)} of ${format(daily)} left`, left <= 0.2 * daily && "low");
  };
  return entry(h("bdi", {}, company), null,
    meter("tokens", daily_tokens, used_today, number),
    meter("dollars", daily_usd, used_today_usd, dollars),
  );
}

function schedule({ id, last_run, next_run, error }) {
  const runs = [last_run && `last ${moment(last_run)}`, next_run && `next ${moment(next_run)}`];
  return entry(h("bdi", {}, id), runs.filter(Boolean).join(" · ") || "has not run", error && h("p", { class: "bad" }, prose(error)));
}
