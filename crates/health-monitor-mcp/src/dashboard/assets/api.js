// Asks the monitor's API.

const PATIENCE_MS = 15_000;

export class Unauthorised extends Error {}

export class Refused extends Error {}

// A null is left out of the query, and so is any empty value but a group's.
export async function ask(route, query = {}) {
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
