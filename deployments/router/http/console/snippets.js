import { hasKey } from "./api.js";
import { byId, element, fill } from "./dom.js";

function snippet(title, code) {
  const block = element("pre", {}, code);
  const button = element("button", { type: "button", className: "small", ariaLabel: `Copy the ${title} lines` }, "Copy");
  button.onclick = async () => {
    getSelection().selectAllChildren(block);
    // The clipboard API exists only on loopback and over TLS.
    await (navigator.clipboard?.writeText(code) ?? document.execCommand("copy"));
    button.textContent = "Copied";
  };
  button.onblur = () => (button.textContent = "Copy");
  return element("div", { className: "snippet" }, element("div", { className: "row" }, title, button), block);
}

export function showSnippets({ tag, version }) {
  const server = new URL(".", location).href.replace(/\/$/, "");
  const url = `${server}/predict/${encodeURIComponent(tag)}${version && `?version=${version}`}`.replaceAll("'", "%27");
  const key = hasKey() ? ' -H "Authorization: Bearer $TAGSERVE_API_KEY"' : "";
  const python = [
    "from tagserve import Client",
    `models = Client(${JSON.stringify(server)})`,
    `answer = models[${JSON.stringify(tag)}].predict("photo.jpg"${version && `, version=${version}`})`,
    "print(answer.data)",
  ];
  fill(byId("snippets"), [url, key], () =>
    tag ? [snippet("curl", `curl --data-binary @photo.jpg '${url}'${key}`), snippet("Python", python.join("\n"))] : [],
  );
}

// For a version whose preprocessing is unknown.
export function showAdvice({ preprocessing, question } = {}) {
  fill(byId("advice"), [question], () =>
    question ? [element("p", {}, question), ...(preprocessing.candidates ?? []).map((line) => snippet("settings", line))] : [],
  );
}
