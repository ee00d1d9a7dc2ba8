import { predict } from "./api.js";
import { byId, element } from "./dom.js";
import { photo, png } from "./pictures.js";

const AT_ONCE = 4;
const MOST_CHARACTERS = 4000;

const short = (number) => String(Number(number.toPrecision(3)));
const figure = (className, content, caption) =>
  element("figure", { className }, content, element("figcaption", {}, caption));

function scores(entries) {
  const row = ({ label, score }) =>
    element(
      "li",
      {},
      element("span", { className: "label" }, label),
      score == null ? null : element("span", {}, score >= 0 && score <= 1 ? `${(100 * score).toFixed(1)}%` : short(score)),
      score == null ? null : element("meter", { value: score, ariaLabel: label }),
    );
  return entries.length ? element("ol", { className: "scores" }, ...entries.map(row)) : element("p", {}, "Nothing found.");
}

// A `postprocess` may use these keys for anything, so the model's kind decides.
function reading(kind, prediction) {
  if (kind === "classes") return scores(prediction.classes);
  if (kind === "boxes" && prediction.boxes) {
    return scores(prediction.boxes.map((box, at) => ({ ...box, label: `${at + 1}. ${box.label ?? "box"}` })));
  }
  if (kind === "text") return element("p", { className: "text" }, prediction.text || "(no text)");
  if (kind === "image") return figure("", png(prediction.image, "The model's image"), "The answer");
  if (kind === "mask") return null;
  const json = JSON.stringify(prediction, null, " ").replace(/\n */g, " ");
  return element("pre", { tabIndex: 0 }, json.length > MOST_CHARACTERS ? `${json.slice(0, MOST_CHARACTERS)}…` : json);
}

function received(preview) {
  if (!preview) return element("p", { className: "quiet" }, "The model received the file itself.");
  const { image, shape, dtype, min, max } = preview;
  const caption = `As the model received it: ${shape.join("×")} ${dtype}, ${short(min)} to ${short(max)}`;
  return figure("received", image && png(image, "The model's input"), caption);
}

async function answer(model, file) {
  const reply = await predict(model.tag, file);
  const { preview, ...prediction } = reply.predictions[0];
  const { kind } = model.versions.find((each) => each.version === reply.version)?.output ?? model.output;
  const original = await photo(file, ["mask", "boxes"].includes(kind) ? prediction : {});
  return [
    element(
      "div",
      { className: "parts" },
      figure("original", original, kind === "mask" ? "Your image, with its mask" : "Your image"),
      received(preview),
      reading(kind, prediction),
    ),
    element("p", { className: "quiet" }, `${reply.model} v${reply.version} answered in ${short(reply.milliseconds)} ms.`),
    ...(reply.warnings ?? []).map((warning) => element("p", { className: "warning" }, warning)),
  ];
}

let waiting = [];

export function showAnswers(model, files) {
  waiting.length = 0; // ends the work on the images before
  const mine = (waiting = files.map((file) => [file, element("div", {}, "Waiting…")]));
  byId("answers").replaceChildren(
    ...mine.map(([file, body]) => element("article", { className: "answer" }, element("h3", {}, file.name), body)),
  );
  Array.from({ length: AT_ONCE }, async () => {
    while (mine.length) {
      const [file, body] = mine.shift();
      const failed = (error) => [element("p", { className: "problem" }, error.message)];
      body.replaceChildren(...(await answer(model, file).catch(failed)));
    }
  });
}
