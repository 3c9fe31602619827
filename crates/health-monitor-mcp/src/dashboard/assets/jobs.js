// The recent jobs, each with its counts and the causes of its failures.

import { h, prose } from "./dom.js";
import { dollars, moment, money, number, percent } from "./format.js";

const STATUSES = ["done", "failed", "expired", "cancelled", "skipped", "running", "queued"];
const STATES = { running: "Running", paused: "Paused" };

// `page` counts from 0.
export function jobs({ jobs: list, has_older }, { namesCompanies, page }) {
  const turn = (page, label) => h("button", { "data-page": page }, label);
  return [
    list.length === 0
      ? h("p", { class: "note" }, "No such job is kept.")
      : h("ol", { class: "jobs", tabindex: 0, "aria-label": "Jobs, latest first" }, list.map((one) => job(one, namesCompanies))),
    h("div", { class: "filters" }, has_older && turn(page + 1, "Older jobs"), page > 0 && turn(page - 1, "Newer jobs")),
  ];
}

function job(summary, namesCompany) {
  const { job_id, company, group, state, submitted_at, total, counts, failures, tier, can_retry, provider_batches = [], plans = [] } = summary;
  const command = (action) => h("code", {}, `batcher-mcp jobs ${action} ${job_id}${summary.flags}`);
  const details = [
    summary.guarantee && promise(summary),
    provider_batches.map(batch),
    plans.map(plan),
    failures.map(cause),
    failures.length > 0 && h("li", { class: "note" }, "For examples: ", command("show"), can_retry && [". To ask again: ", command("retry")]),
  ].flat().filter(Boolean);
  const status = (name) =>
    h("span", { class: (name === "failed" || name === "expired") && "bad" }, `${number(counts[name])} ${name}`);
  const statuses = STATUSES.filter((name) => counts[name] > 0).flatMap((name, index) => [index > 0 && ", ", status(name)]);
  return h("li", { "data-key": job_id },
    h("div", { class: "line" },
      h("span", {},
        namesCompany && h("bdi", { class: "tag" }, company),
        h("code", {}, job_id), " ",
        group && [h("bdi", {}, group), " "],
        h("strong", {}, statuses), ` of ${number(total)}`,
        tier && ` at the ${tier} tier`,
        STATES[state] && h("span", { class: `badge ${state}` }, STATES[state]),
      ),
      h("span", { class: "note" }, [...facts(summary), moment(submitted_at)].join(" · ")),
    ),
    details.length > 0 && h("ul", { class: "causes" }, details),
  );
}

const promise = ({ guarantee: { target, message } }) =>
  h("li", { class: "note" }, h("strong", {}, `Guarantee of ${percent(100 * target)}`), ": ", prose(message));

const batch = ({ stage, id, status, requests, finished }) =>
  h("li", { class: "note" },
    "Provider’s batch ", id && [h("code", {}, id), " "],
    `${(stage === "running" ? status : stage).replace("_", " ")}: ${number(finished)} of ${number(requests)} requests finished`,
  );

const METHODS = { alone: " alone, checks included", batched: " in batches", fallback: ", as a fallback" };

const plan = ({ answered_by, method, tasks, tokens_saved, estimated_savings_usd: saved }) =>
  h("li", { class: "note" },
    `${number(tasks)} by `, h("bdi", {}, answered_by), METHODS[method] ?? "",
    `: ${saved === undefined ? `${number(tokens_saved)} tokens` : dollars(saved)} saved`,
  );

const cause = ({ count, code, cause }) =>
  h("li", {}, h("span", { class: "badge failed" }, `${number(count)} ${code}`), " ", prose(cause));

function facts({ savings = {}, audit, plans, scores = [] }) {
  const { total_tokens, tokens_saved_via_batching, tokens_saved_via_classifier = 0 } = savings;
  const bill = money(savings, plans ? "its plans" : "batching");
  return [
    bill
      ? `${dollars(bill.paid)} paid, against ${dollars(bill.alone)} alone: ${dollars(bill.saved)} saved${bill.parts && ` (${bill.parts})`}`
      : total_tokens > 0 && `${number(total_tokens)} tokens used, ${number(tokens_saved_via_batching + tokens_saved_via_classifier)} saved`,
    audit?.checked > 0 && `audit ${number(audit.agreed)} of ${number(audit.checked)}`,
    ...scores.map(({ column, right, scored }) => scored > 0 && `${column} ${percent((100 * right) / scored)} right`),
  ].filter(Boolean);
}
