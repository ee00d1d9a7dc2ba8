// Paths are relative, so that the console also works behind a proxy's prefix.
const KEY = "tagserve-key";
const PATIENCE_SECONDS = 5;

export const keyInUse = () => sessionStorage.getItem(KEY);
export const hasKey = () => keyInUse() !== null;
export const useKey = (key) => sessionStorage.setItem(KEY, key.trim());

const failure = (code, message) => Object.assign(new Error(message), { code });

async function call(path, options) {
  const key = keyInUse();
  if (key && !/^[ -~]+$/.test(key)) throw failure("unauthenticated", "A key holds only printable ASCII.");
  const headers = key ? { authorization: `Bearer ${key}` } : {};
  let reply, text;
  try {
    reply = await fetch(path, { ...options, headers, cache: "no-store" });
    text = await reply.text();
  } catch ({ name }) {
    const what = name === "TimeoutError" ? `has not answered for ${PATIENCE_SECONDS} s` : "does not answer";
    throw failure("unavailable", `The server ${what}. Check that it is running.`);
  }
  if (reply.ok) return { text, headers: reply.headers };
  const { error } = await new Response(text).json().catch(() => ({}));
  throw failure(error?.code, error?.message ?? `The server answered ${reply.status}.`);
}

export const look = async (path) => (await call(path, { signal: AbortSignal.timeout(1000 * PATIENCE_SECONDS) })).text;

export const json = async (method, path, body) => JSON.parse((await call(path, { method, body: JSON.stringify(body) })).text);

export async function predict({ tag, version, inputs, file }, signal) {
  // As a form, a file is never taken for JSON or a tensor.
  const body = new FormData();
  const bytes = await file.arrayBuffer().catch(() => {
    throw failure("bad_image", "The file has been moved or changed. Pick it again.");
  });
  body.append("image", new Blob([bytes]), "-");
  const query = new URLSearchParams({ ...inputs, preview: "all", ...(version ? { version } : {}) });
  const { text, headers } = await call(`predict/${encodeURIComponent(tag)}?${query}`, { method: "POST", body, signal });
  const milliseconds = Number(/total;dur=([\d.]+)/.exec(headers.get("server-timing"))?.[1]);
  return { ...JSON.parse(text), milliseconds };
}
