import { byId, element, fill, message, percent } from "./dom.js";

const COLUMNS = ["Tag", "Version", "State", "Traffic", "Engine", "Device", "Replicas", "Preprocessing"];

const note = (className, ...parts) =>
  element("tr", { className: "note" }, element("td", { className, colSpan: COLUMNS.length }, ...parts.flatMap((part) => (part instanceof Node ? part : message(part)))));

const toReview = (text, filters) => element("a", { href: `review?${new URLSearchParams(filters)}` }, text);

function shadowing({ tag, capture, shadow: { version, agreement, agreed, differed, failed, dropped } }) {
  if (agreement === null) return ["As the shadow, it has had no copies yet."];
  const count = `${differed} differed`;
  return [
    `As the shadow, it agrees on ${percent(agreement)} of images: ${agreed} agreed, `,
    capture?.disagreements && differed ? toReview(count, { tag, version, reason: "disagreement", state: "" }) : count,
    `, ${failed} failed, and ${dropped} were dropped.`,
  ];
}

function versionRows(model, each, live) {
  const labels = Object.keys(model.labels).filter((name) => each.role && model.labels[name] === each.version);
  const devices = new Set(each.replicas.map(({ device, gpu }) => (device === "gpu" ? `gpu ${gpu}` : "cpu")));
  const share = `${model.traffic[each.version]}%`;
  const sample = { tag: model.tag, version: each.version, reason: "sample" };
  if (each.outdated) labels.push("outdated");
  const state = live ? each.state : "unknown";
  const cells = [
    [model.tag],
    [labels.length ? `${each.version} (${labels.join(", ")})` : String(each.version)],
    [state, { className: `state ${state}` }],
    [{ main: share, canary: `${share} canary`, shadow: "shadow" }[each.role]],
    [[each.engine, (each.fast ?? each.int8)?.forms[0]].filter(Boolean).join(", "), { title: each.engine_reason ?? "" }],
    each.fallback ? ["cpu (fallback)", { className: "warning" }] : [[...devices].join(", ")],
    [live && String(each.replicas.length)],
    [each.steps ? null : each.preprocessing?.origin],
  ].map(([text, properties], at) => {
    const cell = element("td", properties, text || "–");
    cell.dataset.column = COLUMNS[at]; // a phone has no room for the table's head
    return cell;
  });
  return [
    element("tr", {}, ...cells),
    ...(each.steps ? [note("quiet", `A pipeline: ${each.steps.join(" → ")}`)] : []),
    ...(each.reason ? [note(["failed", "missing"].includes(each.state) || each.objection ? "problem" : "quiet", each.reason)] : []),
    ...(each.evaluation?.passed ? [note("quiet", each.evaluation.summary)] : []),
    ...(each.role === "shadow" ? [note("quiet", ...shadowing(model))] : []),
    ...(each.live_accuracy ? [note("quiet", `${each.live_accuracy.summary} `, toReview("Review the sample", sample))] : []),
    ...(each.role === "main" && model.capture?.problem ? [note("problem", model.capture.problem)] : []),
    ...each.warnings.map((warning) => note("warning", warning)),
  ];
}

export function showModels({ models, started }, live) {
  fill(byId("model-columns"), COLUMNS, () => COLUMNS.map((title) => element("th", {}, title)));
  fill(byId("models"), [models, started, live], () => {
    const rows = models.flatMap((model) => model.versions.flatMap((each) => versionRows(model, each, live)));
    return rows.length ? rows : [note("", started ? "No model yet: copy one into the folder." : "The folder has not been read yet.")];
  });
}

// Ray's dashboard listens on the server's loopback, which from another machine is not this browser's.
export function showDashboard(address) {
  const isLoopback = ({ hostname }) => /^(127\.[\d.]+|localhost|\[::1\])$/.test(hostname);
  fill(byId("dashboard"), [address], () => {
    if (!address) return [];
    const url = new URL(address);
    if (["0.0.0.0", "[::]"].includes(url.hostname)) url.hostname = location.hostname;
    if (isLoopback(location) || !isLoopback(url)) {
      return [element("a", { href: url.origin, target: "_blank", rel: "noreferrer" }, "Ray dashboard")];
    }
    const tunnel = element("pre", {}, `ssh -L ${url.port}:${url.host} ${location.hostname}`);
    const advice = ["It listens only on the server itself. Run this, and then open ", url.origin, ".", tunnel];
    return [element("details", {}, element("summary", {}, "Ray dashboard"), ...advice)];
  });
}
