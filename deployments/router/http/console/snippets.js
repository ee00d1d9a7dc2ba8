import { hasKey } from "./api.js";
import { byId, element, fill, message } from "./dom.js";

const INSTALL = "# To install the client: pip install ./client, in a clone of tagserve";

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

const forShell = (text) => `'${text.replaceAll("'", "'\\''")}'`;
const forPython = JSON.stringify;
const dict = (pairs) => `{${pairs.map(([name, value]) => `${forPython(name)}: ${value}`).join(", ")}}`;

// `specs` are the model's inputs, and `file` is the name of the last file that was tried.
export function showSnippets({ tag, version, inputs, takesImages, specs }, file = "photo.jpg") {
  const server = new URL(".", location).href.replace(/\/$/, "");
  const values = Object.entries(inputs).map(([name, text]) => [name, text || "VALUE"]);
  const query = String(new URLSearchParams([...(version ? [["version", version]] : []), ...values]));
  const url = `${server}/predict/${encodeURIComponent(tag)}${query && `?${query}`}`;
  const key = hasKey() ? ' -H "Authorization: Bearer $TAGSERVE_API_KEY"' : "";
  const curl = `curl --data-binary ${forShell(`@${takesImages ? file : "inputs.npz"}`)} ${forShell(url)}${key}`;

  const literal = ([name, text]) => [name, specs[name].dtype !== "string" && /^[\d\s.,[\]-]+$/.test(text) ? text : forPython(text)];
  const zeros = ([name, { shape, dtype }]) => [name, `np.zeros([${(shape ?? [1]).map((side) => side ?? 1).join(", ")}], "${dtype.replace("string", "S")}")`];
  const options = (values.length ? `, inputs=${dict(values.map(literal))}` : "") + (version && `, version=${version}`);
  const model = `models[${forPython(tag)}]`;
  const call = takesImages
    ? [`answer = ${model}.predict(${forPython(file)}${options})`, "print(answer.data)"]
    : [`tensors = ${dict(Object.entries(specs).map(zeros))}`, `print(${model}.predict_tensors(tensors${options}))`];
  const imports = [...(takesImages ? [] : ["import numpy as np"]), "from tagserve import Client"];
  const python = [INSTALL, ...imports, `models = Client(${forPython(server)})`, ...call].join("\n");
  fill(byId("snippets"), [curl, python], () => (tag ? [snippet("curl", curl), snippet("Python", python)] : []));
}

// For a version that can't take photos as it is.
export function showAdvice({ preprocessing, question } = {}, { tag, takesImages }) {
  fill(byId("advice"), [question, takesImages || tag], () => {
    if (question) return [element("p", {}, ...message(question)), ...(preprocessing.candidates ?? []).map((line) => snippet("settings", line))];
    return takesImages ? [] : [element("p", {}, `${tag} takes tensors, not images. "Call it", below, shows how to send them.`)];
  });
}
