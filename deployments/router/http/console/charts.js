// Draws the differences between one look at /metrics and the next.
import { byId, element } from "./dom.js";

const POINTS = 60;
const SVG = "http://www.w3.org/2000/svg";
const SAMPLE = /^tagserve_(images_total|(?:request_seconds|batch_size)_(?:sum|count))\{(.*)\} (\S+)$/gm;
const TAG = /(?:^|,)model="((?:[^"\\]|\\.)*)"/;

const mean = (gains, name) => gains[`${name}_sum`] / gains[`${name}_count`];
const CHARTS = {
  "Images per second": (gains, seconds) => (gains.images_total ?? 0) / seconds,
  "Mean latency, ms": (gains) => 1000 * mean(gains, "request_seconds"),
  "Mean batch size": (gains) => mean(gains, "batch_size"),
};

const history = [];
let last = null;

export function record(metrics) {
  const now = { at: performance.now(), values: new Map() };
  const gains = new Map();
  for (const [, name, labels, text] of metrics.matchAll(SAMPLE)) {
    const tag = TAG.exec(labels)[1].replace(/\\(.)/g, "$1");
    now.values.set(name + labels, Number(text));
    if (!gains.has(tag)) gains.set(tag, {});
    const gain = Math.max(0, Number(text) - (last?.values.get(name + labels) ?? 0));
    gains.get(tag)[name] = (gains.get(tag)[name] ?? 0) + gain;
  }
  if (last) history.push({ gains, seconds: (now.at - last.at) / 1000 });
  history.splice(0, history.length - POINTS);
  last = now;
}

function chart(title, values) {
  const known = values.filter(Number.isFinite);
  const top = Math.max(...known) || 1;
  const step = (value, at) => {
    const point = `${POINTS - values.length + at},${(1 - value / top).toFixed(3)}`;
    return Number.isFinite(values[at - 1]) ? `L${point}` : `M${point}h0`;
  };
  const [svg, path] = ["svg", "path"].map((name) => document.createElementNS(SVG, name));
  path.setAttribute("d", values.map((value, at) => (Number.isFinite(value) ? step(value, at) : "")).join(""));
  svg.setAttribute("viewBox", `0 0 ${POINTS - 1} 1`);
  svg.setAttribute("preserveAspectRatio", "none");
  svg.setAttribute("aria-hidden", "true");
  svg.append(path);
  const latest = element("b", {}, known.at(-1)?.toFixed(1) ?? "–");
  return element("figure", { className: "chart" }, element("figcaption", {}, title, latest), svg);
}

export function showCharts(tag) {
  const series = (read) => history.map(({ gains, seconds }) => read(gains.get(tag) ?? {}, seconds));
  byId("charts").replaceChildren(...Object.entries(CHARTS).map(([title, read]) => chart(title, series(read))));
}
