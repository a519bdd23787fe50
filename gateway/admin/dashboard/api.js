// Calls to the admin API. Paths are relative, so the page also works under a proxy's prefix.

const TIMEOUT_MS = 8000;

async function call(path, options) {
  const reply = await fetch(path, { ...options, signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (reply.ok) return reply;
  const refusal = await reply.json().catch(() => ({}));
  throw new Error(refusal.error ?? `status ${reply.status}`);
}

export const getJson = async (path) => (await call(path)).json();

export const getText = async (path) => (await call(path)).text();

export function post(path, body, token) {
  const headers = { "content-type": "application/json" };
  if (token) headers.authorization = `Bearer ${token}`;
  return call(path, { method: "POST", headers, body: JSON.stringify(body) });
}
