// Asks the monitor again and again for what the reader has chosen, and shows the replies.

import { Refused, Unauthorised, ask } from "./api.js";
import { Chart } from "./chart.js";
import { byId, render, renderSelect } from "./dom.js";
import { groupName } from "./format.js";
import { jobs } from "./jobs.js";
import * as panels from "./panels.js";
import { sessionChoices, timeline } from "./timeline.js";
import { GROUP, change, order, readAddress, view } from "./view.js";

const REFRESH_MS = 1500;
// With the pause between refreshes, a server that has frozen is noticed within five seconds.
const OVERDUE_MS = 2500;

// Where the reader is in the timeline. It stays with the session that was latest when it was first shown.
const place = { session: "", before: "", open: new Set() };
const leavePlace = () => Object.assign(place, { session: "", before: "", open: new Set() });
let jobPage = 0;
// What is on the page, and the company and the page of the timeline that it is of.
let shown = null;

const charts = [
  new Chart(byId("savings-chart"), "Tokens saved", [
    { field: "tokens_saved_via_batching", label: "saved", colour: "gain" },
  ]),
  new Chart(byId("requests-chart"), "Requests", [
    { field: "requests_total", label: "made", colour: "spent" },
    { field: "requests_saved", label: "avoided", colour: "spared" },
  ]),
];

async function load(caller) {
  const { company, timeframe } = view;
  const group = view.group ? view.group.slice(GROUP.length) : null;
  const session = view.session || place.session;
  const page = jobPage;
  const everything = ask("metrics");
  const [all, metrics, health, history, recent, calls, sessions] = await Promise.all([
    everything,
    company || timeframe !== "all" ? ask("metrics", { company, timeframe }) : everything,
    ask("health", { company, timeframe }),
    ask("history", { company, timeframe, group }),
    ask("jobs", { company, timeframe, failed: view.outcome === "failed", search: view.search, page }),
    ask("timeline", { company, session, before: place.before, expand: [...place.open].join() }),
    ask("sessions", { company }),
  ]);
  return { caller, company, before: place.before, all, metrics, health, history, calls, recent, page, ...sessions };
}

function show(replies) {
  const { caller, all, metrics, health, history, calls, recent, page, sessions } = replies;
  const hasJobs = recent.jobs.length > 0 || page > 0 || view.outcome !== "" || view.search !== "";
  const isEmpty = all.companies.length === 0;
  const hasTurned = shown?.before !== replies.before || shown?.calls.session !== calls.session;
  if (shown?.page !== page) document.querySelector(".jobs")?.scrollTo(0, 0);
  shown = replies;
  place.session = view.session ? "" : (calls.session ?? "");
  reveal({ content: true, filters: true, "sign-in": false, "signed-in": caller !== null, problem: false });
  reveal({ empty: isEmpty && !hasJobs, totals: !isEmpty, work: !isEmpty, "jobs-card": hasJobs });
  reveal({ timeframe: !isEmpty, company: caller === null && (!isEmpty || view.company !== "") });
  reveal({ session: sessions.length > 0 || view.session !== "" });

  const companies = all.companies.map(({ company }) => [company, company]);
  const groups = [...new Set(history.groups.map(({ group }) => group))].sort();
  renderSelect(byId("company"), [["", "All companies"], ...companies], view.company);
  renderSelect(byId("group"), [["", "All groups"], ...groups.map((name) => [GROUP + name, groupName(name)])], view.group);
  renderSelect(byId("session"), sessionChoices(sessions), view.session);

  render(byId("caller"), caller);
  render(byId("alerts"), panels.alerts(health));
  render(byId("figures"), panels.figures(metrics.total));
  render(byId("jobs"), jobs(recent, { namesCompanies: caller === null && companies.length > 1, page }));
  render(byId("companies"), panels.companies(metrics.companies, history.groups, order()));
  render(byId("now"), panels.now(health));
  const newer = !view.session && sessions[0]?.session !== calls.session ? sessions[0] : undefined;
  render(byId("timeline"), timeline(calls, { isLatest: !place.before, wanted: view.session, newer }));
  if (hasTurned) document.querySelector(".timeline")?.scrollTo(0, 0);
  for (const chart of charts) chart.show(history);
  setLink("live", "Live");
}

function reveal(parts) {
  for (const [id, isShown] of Object.entries(parts)) byId(id).hidden = !isShown;
}

function setLink(state, text) {
  document.body.dataset.link = state;
  render(byId("link"), text);
}

// Says why the view is not the one that a link asked for.
function notify(text) {
  render(byId("notice"), text);
  reveal({ notice: text !== "" });
}

// A new page has nothing of the company, in its elements or in its memory.
function leave() {
  clearTimeout(timer);
  latest++;
  change({ company: "", group: "", session: "", search: "" });
  reveal({ content: false, filters: false, notice: false });
  location.reload();
}

function askForToken() {
  if (shown) return leave();
  const wasRefused = sessionStorage.getItem("token") !== null;
  sessionStorage.removeItem("token");
  reveal({ content: false, filters: false, problem: false, "sign-in": true, refused: wasRefused });
  setLink("waiting", "Signed out");
  byId("token").focus();
}

function showProblem(error) {
  const unreachable = "The monitor does not answer, so what is shown may be out of date. " +
    "Check that health-monitor-mcp serve is running; this page keeps trying.";
  render(byId("problem"), error instanceof Refused ? error.message : unreachable);
  reveal({ problem: true, filters: true });
  setLink("lost", "Not updating");
}

let timer;
let latest = 0;

// Only the latest refresh may draw, or a slow reply could undo a newer choice.
async function refresh() {
  clearTimeout(timer);
  const mine = ++latest;
  for (const name of ["timeframe", "outcome", "search"]) {
    if (byId(name).value !== view[name]) byId(name).value = view[name];
  }
  if (shown && shown.company !== view.company) {
    // One company's figures must never stand under another's name.
    reveal({ content: false });
    setLink("waiting", "Loading");
  }
  const overdue = setTimeout(() => mine === latest && showProblem(), OVERDUE_MS);
  try {
    const { company: caller } = await ask("caller");
    if (mine !== latest) return;
    if (caller !== null && view.company && view.company !== caller) {
      notify(`This link is for the company “${view.company}”. You are signed in as “${caller}”, so that is shown.`);
      change({ company: "", group: "", session: "" });
    }
    const replies = await load(caller);
    if (mine === latest) show(replies);
  } catch (error) {
    if (mine !== latest) return;
    if (error instanceof Unauthorised) return askForToken();
    showProblem(error);
  } finally {
    clearTimeout(overdue);
  }
  if (mine === latest && !document.hidden) timer = setTimeout(refresh, REFRESH_MS);
}

function choose(name, value) {
  if (name === "company" || name === "session") leavePlace();
  jobPage = 0;
  change({ ...(name === "company" && { group: "", session: "" }), [name]: value });
  notify("");
  refresh();
}

function followAddress() {
  leavePlace();
  jobPage = 0;
  notify(readAddress());
  refresh();
}

for (const name of Object.keys(view)) {
  byId(name)?.addEventListener(name === "search" ? "input" : "change", ({ target }) => choose(name, target.value));
}

byId("jobs").addEventListener("click", ({ target }) => {
  const page = target.closest("button")?.dataset.page;
  if (page === undefined) return;
  jobPage = Number(page);
  refresh();
});

byId("timeline").addEventListener("click", ({ target }) => {
  const { item, before, latest } = target.closest("button")?.dataset ?? {};
  if (latest !== undefined) leavePlace();
  else if (before !== undefined) place.before = before;
  else if (item === undefined) return;
  else if (!place.open.delete(item)) place.open.add(item);
  refresh();
});

byId("companies").addEventListener("click", ({ target }) => {
  const by = target.closest("button")?.dataset.sort;
  if (by === undefined) return;
  const isDescending = by === order().by ? !order().isDescending : by !== "company";
  change({ sort: isDescending ? `-${by}` : by });
  render(byId("companies"), panels.companies(shown.metrics.companies, shown.history.groups, order()));
});

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", byId("token").value.trim());
  event.target.reset();
  leavePlace();
  refresh();
});

byId("sign-out").addEventListener("click", () => {
  sessionStorage.removeItem("token");
  leave();
});

document.addEventListener("visibilitychange", () => document.hidden || refresh());
window.addEventListener("hashchange", followAddress);
followAddress();
