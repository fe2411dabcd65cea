// Calls to the admin port, with the key that this tab was given.

const TIMEOUT_MS = 15000;
const KEY = "prefixgate-admin-key";

export class NeedsKey extends Error {}

export const useKey = (key) => sessionStorage.setItem(KEY, key);

// The links that the gateway prints end in `#key=...`. The key must not stay in the address bar.
function takeKeyFromLink() {
  if (!location.hash.startsWith("#key=")) return;
  useKey(new URLSearchParams(location.hash.slice(1)).get("key"));
  history.replaceState(null, "", location.pathname);
}
takeKeyFromLink();
addEventListener("hashchange", takeKeyFromLink);

export async function get(path, query = {}) {
  const key = sessionStorage.getItem(KEY);
  // A header holds bytes, and the gateway reads them as UTF-8.
  const bytes = key && String.fromCharCode(...new TextEncoder().encode(key));
  const headers = key ? { Authorization: `Bearer ${bytes}` } : {};
  const url = `admin/${path}?${new URLSearchParams(query)}`;
  const reply = await fetch(url, { headers, signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (reply.status === 401) throw new NeedsKey(key ? "That key is not valid." : "");
  const body = await reply.json();
  if (!reply.ok) throw new Error(body.error.message);
  return body;
}
