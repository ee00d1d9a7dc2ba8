// One reply, as a person reads it.
import { button, element, percent, scoreText, short } from "./dom.js";
import { boxName, cutOut, drawn, load, picture, save, withMasks } from "./pictures.js";

const MOST_CHARACTERS = 4000;

function scores(classes) {
  const row = ({ label, score }) =>
    element(
      "li",
      {},
      element("span", { className: "label" }, label),
      element("span", {}, scoreText(score)),
      element("meter", { value: score, ariaLabel: label }),
    );
  return element("ol", { className: "scores" }, ...classes.map(row));
}

function boxList(boxes, photo, original) {
  const row = (box, at) =>
    element(
      "li",
      {},
      element("span", { className: "number" }, `#${at + 1}`),
      cutOut(photo, original, box),
      element(
        "span",
        { className: "label" },
        boxName(box, true),
        box.score == null ? null : element("div", { className: "quiet" }, `box: ${scoreText(box.score)}`),
      ),
    );
  const list = element("ol", { className: "list boxes", tabIndex: 0 }, ...boxes.map(row));
  return element("div", { className: "wide" }, element("div", { className: "quiet" }, `${boxes.length} found`), list);
}

function legend(classes) {
  const row = ({ label, color, part }) => {
    const swatch = element("span", { className: "swatch" });
    swatch.style.background = color ?? "none";
    return element("li", {}, swatch, element("span", { className: "label" }, label), percent(part));
  };
  return element("ul", { className: "list legend" }, ...classes.map(row));
}

// A `postprocess` may use these keys for anything, so the model's kind decides.
async function reading(kind, prediction, photo, original, name) {
  const found = { classes: prediction.classes, boxes: prediction.boxes }[kind];
  if (found?.length === 0) return element("p", {}, "Nothing found.");
  if (found) return kind === "classes" ? scores(found) : boxList(found, photo, original);
  if (kind === "text") return element("p", { className: "text" }, prediction.text || "(no text)");
  if (kind === "mask" && prediction.mask) return legend(original.legend);
  if (kind === "image" && prediction.image) return picture(await load("png", prediction.image), "The answer", name);
  const json = JSON.stringify(prediction, null, " ").replace(/\n */g, " ");
  return element("pre", { tabIndex: 0 }, json.length > MOST_CHARACTERS ? `${json.slice(0, MOST_CHARACTERS)}…` : json);
}

async function received({ image, shape, dtype, min, max }, name) {
  const caption = `As the model received it: ${shape.join("×")} ${dtype}, ${short(min)} to ${short(max)}`;
  if (!image) return element("p", { className: "quiet" }, caption);
  const fed = Object.assign(await load("png", image), { alt: "The model's input" });
  return picture(fed, caption, `${name}-input`, { className: "received" });
}

// `about` is what /models said of the version that answered.
export async function showPrediction(file, reply, about) {
  const { preview, original, ...prediction } = reply.predictions[0];
  const kind = about?.output.kind;
  const name = `${file.replace(/\.[^.]*$/, "")}-${reply.model}-v${reply.version}`;
  const photo = await load("jpeg", original.image);
  const boxes = await withMasks((["boxes", "text"].includes(kind) && prediction.boxes) || []);
  const draw = (width, density) => drawn(photo, original, boxes, width, density);
  const caption = `Your image, ${original.width}×${original.height}${kind === "mask" ? ", with its mask" : ""}`;
  const steps = Object.entries(reply.versions ?? {}).map(([tag, version]) => `${tag} v${version}`);
  const json = () => new Blob([JSON.stringify({ ...reply, predictions: [prediction], milliseconds: undefined })]);
  return [
    element(
      "div",
      { className: "row" },
      element("h4", {}, `${reply.model} v${reply.version}`),
      element("span", { className: "quiet" }, [...steps, `${short(reply.milliseconds)} ms`].join(" · ")),
      button("Save JSON", () => save(json(), `${name}.json`), { className: "small" }),
    ),
    element(
      "div",
      { className: boxes.length ? "parts detailed" : "parts" },
      picture(photo, caption, name, { className: "original", draw }),
      await reading(kind, prediction, photo, original, `${name}-answer`),
      preview ? await received(preview, name) : null,
    ),
  ];
}
