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

// For a version whose preprocessing nobody has stated.
export function showAdvice({ preprocessing, settings_file } = {}) {
  const { confidence, scale, color, mean, std, invert } = preprocessing ?? {};
  fill(byId("advice"), [preprocessing, settings_file], () => {
    if (!scale || !["guessed", "assumed"].includes(confidence)) return [];
    const lines = [
      "image:",
      `  scale: ${scale}  # as in training: 0..1, -1..1 or 0..255`,
      ...(["rgb", "bgr"].includes(color) ? [`  color: ${color}  # bgr if OpenCV read the training images`] : []),
      ...(mean.some(Boolean) ? [`  mean: [${mean.join(", ")}]`, `  std: [${std.join(", ")}]`] : []),
      ...(invert ? ["  invert: true"] : []),
    ];
    const file = element("code", {}, settings_file);
    const how = [" in the models folder. Create that file, or add them under its ", element("code", {}, "image:"), " line if it has one."];
    return [
      element("p", {}, `This model's preprocessing is ${confidence}. Correct these lines, and put them in `, file, ...how),
      snippet("settings", lines.join("\n")),
    ];
  });
}
