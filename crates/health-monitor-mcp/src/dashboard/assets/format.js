// Figures as people read them, in the page's language; times of day follow the reader's habits.

const WHOLE = new Intl.NumberFormat("en");
const SHORT = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });

export const number = (value) => WHOLE.format(value);
export const short = (value) => SHORT.format(value);
export const percent = (value) => `${Number(value.toFixed(2))}%`;
export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
export const groupName = (group) => group || "No group";

export function dollars(usd) {
  const amount = Math.abs(usd);
  const places = amount === 0 || amount >= 0.1 ? 2 : amount >= 0.001 ? 4 : 6;
  return usd.toLocaleString("en", { style: "currency", currency: "USD", minimumFractionDigits: places });
}

export function span(ms) {
  if (ms < 1000) return `${ms} ms`;
  if (ms < 120_000) return `${Number((ms / 1000).toFixed(ms < 10_000 ? 1 : 0))} s`;
  if (ms < 7_200_000) return `${Math.round(ms / 60_000)} min`;
  if (ms < 172_800_000) return `${Math.round(ms / 3_600_000)} h`;
  return `${Math.round(ms / 86_400_000)} days`;
}

const DATE = { month: "short", day: "numeric" };
const TIME = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };

// With its date, unless that is today's.
export function moment(at, { seconds = false } = {}) {
  const when = new Date(at);
  const isToday = when.toDateString() === new Date().toDateString();
  const second = seconds ? "2-digit" : undefined;
  return when.toLocaleString([], isToday ? { ...TIME, second } : { ...DATE, ...TIME });
}

// The monitor's days are those of UTC.
export const day = (at) => new Date(at).toLocaleDateString([], { ...DATE, timeZone: "UTC" }) + " UTC";

// The monitor's sentences have their times in RFC 3339.
export const withLocalTimes = (text) =>
  text.replace(/\d{4}-\d\d-\d\dT[\d:.]+(Z|[+-]\d\d:\d\d)/g, (time) => moment(time, { seconds: true }));

// A bill in dollars, if its prices are known. The monitor keeps each kind of saving apart.
export function money({ estimated_cost_usd: paid, estimated_savings_usd: batching = 0, tier_savings_usd, dedupe_savings_usd }, saver = "batching") {
  if (paid === undefined) return undefined;
  const others = [["the cheaper tier", tier_savings_usd], ["dedupe", dedupe_savings_usd]].filter(([, usd]) => usd);
  const saved = others.reduce((sum, [, usd]) => sum + usd, batching);
  const parts = [[saver, batching], ...others].map(([name, usd]) => `${dollars(usd)} by ${name}`).join(", ");
  return { paid, saved, alone: paid + saved, parts: others.length > 0 ? parts : "" };
}
