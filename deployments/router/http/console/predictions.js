// One reply, as a person reads it.
import { button, element, percent, short } from "./dom.js";
import { drawn, load, picture, save, withMasks } from "./pictures.js";
import { boxesIn, render, wordsFor } from "./render.js";

function legend(classes) {
  const row = ({ label, color, part }) => {
    const swatch = element("span", { className: "swatch" });
    swatch.style.background = color ?? "none";
    return element("li", {}, swatch, element("span", { className: "label" }, label), percent(part));
  };
  return element("ul", { className: "list legend" }, ...classes.map(row));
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
  const name = `${file.replace(/\.[^.]*$/, "")}-${reply.model}-v${reply.version}`;
  const photo = await load("jpeg", original.image);
  // Only in a pipeline is it known whose pixels the boxes of a `postprocess` are in.
  const boxes = about?.output.kind === "hook" && !about.steps ? [] : boxesIn(prediction);
  const shapes = await withMasks(boxes.map((box) => ({ ...box, words: wordsFor(box) })));
  const draw = (width, density) => drawn(photo, original, shapes, width, density);
  const hasMask = original.legend.length > 0;
  const caption = `Your image, ${original.width}×${original.height}${hasMask ? ", with its mask" : ""}`;
  const numbers = new Map(boxes.map((box, at) => [box, at + 1]));
  const said = await render(prediction, { photo, original, numbers, name, versions: reply.versions ?? {} });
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
      element("div", { className: "reading" }, ...said, hasMask ? legend(original.legend) : null),
      preview ? await received(preview, name) : null,
    ),
  ];
}
