// Paths are relative, so that the console also works behind a proxy's prefix.
const KEY = "tagserve-key";

export const hasKey = () => sessionStorage.getItem(KEY) !== null;
export const useKey = (key) => sessionStorage.setItem(KEY, key.trim());

const failure = (code, message) => Object.assign(new Error(message), { code });

export async function call(path, options = {}) {
  const key = sessionStorage.getItem(KEY);
  if (key && !/^[ -~]+$/.test(key)) throw failure("unauthenticated", "A key holds only printable ASCII.");
  const headers = key ? { authorization: `Bearer ${key}` } : {};
  const reply = await fetch(path, { ...options, headers, cache: "no-store" }).catch(() => {
    throw failure("unavailable", "The server does not answer. Check that it is running.");
  });
  if (reply.ok) return reply;
  const { error } = await reply.json().catch(() => ({}));
  throw failure(error?.code, error?.message ?? `The server answered ${reply.status}.`);
}

export async function predict(tag, file) {
  // As a form, a file is never taken for JSON or a tensor.
  const body = new FormData();
  body.append("image", file, "-");
  const reply = await call(`predict/${encodeURIComponent(tag)}?preview=true`, { method: "POST", body });
  const milliseconds = Number(/total;dur=([\d.]+)/.exec(reply.headers.get("server-timing"))?.[1]);
  return { ...(await reply.json()), milliseconds };
}
