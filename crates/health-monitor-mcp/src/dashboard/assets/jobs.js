// The recent jobs, each with its counts and the causes of its failures.

import { h, prose } from "./dom.js";
import { dollars, moment, number, percent } from "./format.js";

const STATUSES = ["done", "failed", "expired", "cancelled", "skipped", "running", "queued"];
const STATES = { running: "Running", paused: "Paused" };

export function jobs(list, { namesCompanies }) {
  return h("ol", { class: "jobs", tabindex: 0, "aria-label": "Jobs, latest first" },
    list.map((one) => job(one, namesCompanies)),
  );
}

function job({ job_id, company, group, state, submitted_at, total, counts, failures, tier, provider_batches = [], ...figures }, namesCompany) {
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
      h("span", { class: "note" }, [...facts(figures), moment(submitted_at)].join(" · ")),
    ),
    provider_batches.length > 0 && h("ul", { class: "causes" }, provider_batches.map(batch)),
    failures.length > 0 && h("ul", { class: "causes" }, failures.map(cause)),
  );
}

const batch = ({ stage, id, status, requests, finished }) =>
  h("li", { class: "note" },
    "Provider’s batch ", id && [h("code", {}, id), " "],
    `${(stage === "running" ? status : stage).replace("_", " ")}: ${number(finished)} of ${number(requests)} requests finished`,
  );

const cause = ({ count, code, cause }) =>
  h("li", {}, h("span", { class: "badge failed" }, `${number(count)} ${code}`), " ", prose(cause));

function facts({ savings, audit, scores = [] }) {
  const { estimated_cost_usd: cost, estimated_savings_usd: saved, total_tokens, tokens_saved_via_batching } = savings ?? {};
  const bill = cost === undefined
    ? total_tokens > 0 && `${number(total_tokens)} tokens, ${number(tokens_saved_via_batching)} saved`
    : `${dollars(cost)}, ${dollars(saved)} saved`;
  return [
    bill,
    savings?.tier_savings_usd > 0 && `${dollars(savings.tier_savings_usd)} off by its tier`,
    audit?.checked > 0 && `audit ${number(audit.agreed)} of ${number(audit.checked)}`,
    ...scores.map(({ column, right, scored }) => scored > 0 && `${column} ${percent((100 * right) / scored)} right`),
  ].filter(Boolean);
}
