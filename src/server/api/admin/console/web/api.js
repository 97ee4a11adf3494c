// Requests to the admin port. Paths are relative, so the pages also work behind a proxy that adds a prefix.

import { askForToken, token } from "./token.js";

const TIMEOUT_MS = 15000;

/**
 * Sends a request, again with a new token for as long as weir answers 401 and the user gives one.
 * @param {string} method
 * @param {string} path
 * @param {string} [body] JSON.
 */
export async function send(method, path, body) {
  for (;;) {
    const sent = token();
    const headers = new Headers();
    if (sent) headers.set("Authorization", `Bearer ${sent}`);
    if (body !== undefined) headers.set("Content-Type", "application/json");
    const options = { method, headers, body, signal: AbortSignal.timeout(TIMEOUT_MS) };
    const response = await fetch(`.${path}`, { ...options, cache: "no-store" }).catch(() => {
      throw new Error("weir does not answer.");
    });
    if (response.status !== 401 || (sent === token() && !(await askForToken()))) return response;
  }
}

/**
 * The JSON of a successful reply. Any other reply is thrown, as weir's own message.
 * @param {string} method
 * @param {string} path
 * @param {object} [body]
 */
export async function call(method, path, body) {
  const response = await send(method, path, body && JSON.stringify(body));
  if (response.ok) return response.json();
  const problem = await response.json().catch(() => ({}));
  throw new Error(problem.error ?? `weir answered ${response.status} ${response.statusText}`);
}

/**
 * Wraps an asynchronous function so that only its latest call reaches `show`: replies may overtake each other.
 * @template T
 * @param {() => Promise<T>} load
 * @param {(value: T) => void} show
 */
export function latestOnly(load, show) {
  let calls = 0;
  return async () => {
    const call = ++calls;
    const value = await load();
    if (call === calls) show(value);
  };
}
