// What the reader has chosen. It is kept in the address, so that a view can be bookmarked.

const USUAL = { company: "", timeframe: "all", group: "", session: "", sort: "company", outcome: "", search: "" };
const TIMEFRAMES = ["all", "last_week", "last_day", "last_hour"];
// The tasks without a group have the empty name, so a group's choice is its name after this.
export const GROUP = "=";

// An empty choice means all.
export const view = { ...USUAL };

// Takes the choices from the address. Returns what to tell the reader about one that cannot be used.
export function readAddress() {
  const address = new URLSearchParams(location.hash.slice(1));
  for (const name of Object.keys(USUAL)) view[name] = address.get(name) || USUAL[name];
  if (view.group && !view.group.startsWith(GROUP)) view.group = GROUP + view.group;
  if (TIMEFRAMES.includes(view.timeframe)) return "";
  const unknown = view.timeframe;
  change({ timeframe: USUAL.timeframe });
  return `This link asks for the timeframe “${unknown}”, which does not exist. All time is shown.`;
}

// A minus before the name of a column means from the largest down.
export const order = () => ({ by: view.sort.replace(/^-/, ""), isDescending: view.sort.startsWith("-") });

export function change(choices) {
  Object.assign(view, choices);
  const chosen = Object.entries(view).filter(([name, value]) => value !== USUAL[name]);
  history.replaceState(null, "", `#${new URLSearchParams(chosen)}`);
}
