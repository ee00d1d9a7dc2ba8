// Draws the differences between one look at /metrics and the next.
import { byId, element } from "./dom.js";

const SECONDS = 60;
// After a longer wait between two looks, nobody knows when their difference came about.
const LONGEST_STEP_SECONDS = 4;
const [LEFT, RIGHT, TOP, BOTTOM] = [42, 296, 8, 64];
const SAMPLE = /^tagserve_(images_total|requests_total|(?:request_seconds|batch_size)_(?:sum|count))\{(.*)\} (\S+)$/gm;
const TAG = /(?:^|,)model="((?:[^"\\]|\\.)*)"/;
const SUCCEEDED = /(?:^|,)outcome="ok"(?:,|$)/;

const mean = (gains, name) => gains[`${name}_sum`] / gains[`${name}_count`];
const CHARTS = {
  "Images per second": (gains, seconds) => (gains.images_total ?? 0) / seconds,
  "Failed requests per second": (gains, seconds) => (gains.requests_total ?? 0) / seconds,
  "Mean latency, ms": (gains) => 1000 * mean(gains, "request_seconds"),
  "Mean batch size": (gains) => mean(gains, "batch_size"),
};

const clock = () => performance.now() / 1000;
let history = [];
let last = null;

export function record(metrics) {
  const now = { at: clock(), values: new Map() };
  const gains = new Map();
  for (const [, name, labels, text] of metrics.matchAll(SAMPLE)) {
    if (SUCCEEDED.test(labels)) continue;
    const tag = TAG.exec(labels)[1].replace(/\\(.)/g, "$1");
    now.values.set(name + labels, Number(text));
    if (!gains.has(tag)) gains.set(tag, {});
    const gain = Math.max(0, Number(text) - (last?.values.get(name + labels) ?? 0));
    gains.get(tag)[name] = (gains.get(tag)[name] ?? 0) + gain;
  }
  if (last) history.push({ at: now.at, gains, seconds: now.at - last.at });
  last = now;
}

function shape(name, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", name);
  for (const [key, value] of Object.entries(attributes)) made.setAttribute(key, value);
  made.append(...children);
  return made;
}

function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 4, 6, 10].find((step) => step * power >= value);
}

function chart(title, values, live) {
  const known = values.filter(Number.isFinite);
  const top = roundUp(Math.max(1, ...known));
  const x = (age) => RIGHT - (age / SECONDS) * (RIGHT - LEFT);
  const y = (value) => BOTTOM - (value / top) * (BOTTOM - TOP);
  const step = (value, at) => {
    const point = `${x(clock() - history[at].at).toFixed(1)},${y(value).toFixed(1)}`;
    return Number.isFinite(values[at - 1]) ? `L${point}` : `M${point}h0`;
  };
  const isAlone = (at) => [-1, 0, 1].every((step) => Number.isFinite(values[at + step]) === !step);
  const svg = shape(
    "svg",
    { viewBox: `0 0 ${RIGHT + 4} ${BOTTOM + 18}`, role: "img", "aria-label": `${title}, over the last minute` },
    ...[0, top / 2, top].flatMap((value) => [
      shape("line", { x1: LEFT, x2: RIGHT, y1: y(value), y2: y(value) }),
      shape("text", { x: LEFT - 5, y: y(value) + 4, "text-anchor": "end" }, value),
    ]),
    ...[[60, "start"], [30, "middle"], [0, "end"]].map(([age, anchor]) =>
      shape("text", { x: x(age), y: BOTTOM + 15, "text-anchor": anchor }, age ? `${age} s ago` : "now"),
    ),
    ...values.flatMap((value, at) => (isAlone(at) ? [shape("circle", { cx: x(clock() - history[at].at), cy: y(value), r: 3 })] : [])),
    shape("path", { d: values.map((value, at) => (Number.isFinite(value) ? step(value, at) : "")).join("") }),
  );
  const isOld = !Number.isFinite(values.at(-1));
  const latest = element("b", {}, (live && known.at(-1)?.toFixed(1)) || "–");
  const className = title.startsWith("Failed") && known.some(Boolean) ? "chart failing" : "chart";
  return element("figure", { className }, element("figcaption", {}, live && known.length && isOld ? `${title}, when last used` : title, latest), svg);
}

export function showCharts(tag, live) {
  history = history.filter(({ at }) => clock() - at <= SECONDS);
  const series = (read) =>
    history.map(({ gains, seconds }) => (seconds > LONGEST_STEP_SECONDS ? NaN : read(gains.get(tag) ?? {}, seconds)));
  byId("live-title").textContent = [live ? "Live" : "Not live", tag].filter(Boolean).join(": ");
  byId("charts").replaceChildren(...Object.entries(CHARTS).map(([title, read]) => chart(title, series(read), live)));
}
