// Keeps what the reader has chosen, asks the monitor for it again and again, and shows the replies.

import { Chart } from "./chart.js";
import { byId, render, renderSelect } from "./dom.js";
import { groupName } from "./format.js";
import * as panels from "./panels.js";
import { sessionChoices, timeline } from "./timeline.js";

const REFRESH_MS = 1500;
const PATIENCE_MS = 15_000;
// The tasks without a group have the empty name, so a group's choice is its name after this.
const GROUP = "=";

// These choices are kept in the address, so that a view can be bookmarked. An empty one means all.
const address = new URLSearchParams(location.hash.slice(1));
const view = { company: "", timeframe: "all", group: "", session: "" };
for (const name of Object.keys(view)) view[name] = address.get(name) ?? view[name];
// Where the reader is in the timeline. While they read there, it stays with their session.
const place = { session: "", before: "", open: new Set() };

const charts = [
  new Chart(byId("savings-chart"), "Tokens saved", [
    { field: "tokens_saved_via_batching", label: "saved", colour: "gain" },
  ]),
  new Chart(byId("requests-chart"), "Requests", [
    { field: "requests_total", label: "made", colour: "spent" },
    { field: "requests_saved", label: "avoided", colour: "spared" },
  ]),
];

class Unauthorised extends Error {}
class Refused extends Error {}

async function ask(route, query) {
  const token = sessionStorage.getItem("token");
  const given = Object.entries(query).filter(([name, value]) => (name === "group" ? value !== null : value));
  const response = await fetch(`api/dashboard/${route}?${new URLSearchParams(given)}`, {
    headers: token ? { authorization: `Bearer ${token}` } : {},
    signal: AbortSignal.timeout(PATIENCE_MS),
  });
  if (response.status === 401) throw new Unauthorised();
  const body = await response.json();
  if (!response.ok) throw new Refused(body.error.message);
  return body;
}

async function load() {
  const { company, timeframe } = view;
  const group = view.group ? view.group.slice(GROUP.length) : null;
  const session = view.session || place.session;
  const everything = ask("metrics", {});
  const [all, metrics, health, history, calls] = await Promise.all([
    everything,
    company || timeframe !== "all" ? ask("metrics", { company, timeframe }) : everything,
    ask("health", { company, timeframe }),
    ask("history", { company, timeframe, group }),
    ask("timeline", { company, session, before: place.before, expand: [...place.open].join() }),
  ]);
  return { all, metrics, health, history, calls };
}

let shownSession = "";

function show({ all, metrics, health, history, calls }) {
  const isEmpty = all.companies.length === 0;
  const hasToken = sessionStorage.getItem("token") !== null;
  reveal({ content: true, filters: true, "sign-in": false, "sign-out": hasToken, problem: false });
  reveal({ empty: isEmpty, work: !isEmpty, timeframe: !isEmpty, company: !isEmpty && !hasToken });
  reveal({ session: calls.sessions.length > 0 });

  const companies = all.companies.map(({ company }) => [company, company]);
  const groups = [...new Set(history.groups.map(({ group }) => group))].sort();
  renderSelect(byId("company"), [["", "All companies"], ...companies], view.company);
  renderSelect(byId("group"), [["", "All groups"], ...groups.map((name) => [GROUP + name, groupName(name)])], view.group);
  renderSelect(byId("session"), sessionChoices(calls), view.session);

  render(byId("alerts"), panels.alerts(health));
  render(byId("figures"), panels.figures(metrics.total));
  render(byId("companies"), panels.companies(metrics.companies, history.groups));
  render(byId("now"), panels.now(health));
  render(byId("timeline"), timeline(calls, { isLatest: !place.before }));
  for (const chart of charts) chart.show(history);
  shownSession = calls.session ?? "";
  setLink("live", "Live");
}

function reveal(parts) {
  for (const [id, shown] of Object.entries(parts)) byId(id).hidden = !shown;
}

function setLink(state, text) {
  document.body.dataset.link = state;
  render(byId("link"), text);
}

function askForToken() {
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
  try {
    const replies = await load();
    if (mine === latest) show(replies);
  } catch (error) {
    if (mine !== latest) return;
    if (error instanceof Unauthorised) return askForToken();
    showProblem(error);
  }
  if (mine === latest && !document.hidden) timer = setTimeout(refresh, REFRESH_MS);
}

function choose(choices) {
  if ("company" in choices) Object.assign(view, { group: "", session: "" });
  if ("company" in choices || "session" in choices) Object.assign(place, { session: "", before: "", open: new Set() });
  Object.assign(view, choices);
  const chosen = Object.entries(view).filter(([name, value]) => value && (name !== "timeframe" || value !== "all"));
  window.history.replaceState(null, "", `#${new URLSearchParams(chosen)}`);
  refresh();
}

for (const name of Object.keys(view)) {
  byId(name).addEventListener("change", ({ target }) => choose({ [name]: target.value }));
}

byId("timeline").addEventListener("click", ({ target }) => {
  const { item, before } = target.closest("button")?.dataset ?? {};
  if (item === undefined && before === undefined) return;
  if (item === undefined) place.before = before;
  else if (!place.open.delete(item)) place.open.add(item);
  place.session = place.before || place.open.size > 0 ? shownSession : "";
  refresh();
});

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", byId("token").value.trim());
  event.target.reset();
  choose({ company: "" });
});

byId("sign-out").addEventListener("click", () => {
  sessionStorage.removeItem("token");
  location.reload();
});

document.addEventListener("visibilitychange", () => document.hidden || refresh());
byId("timeframe").value = view.timeframe;
refresh();
