// Any prediction, and whatever is nested in it. A user's function may put anything under any key, so a
// value's own shape decides how it is drawn.
import { element, message, scoreText, short } from "./dom.js";
import { cutOut, load, picture } from "./pictures.js";

const MOST_CHARACTERS = 4000;
const IN_A_BOX = { characters: 120, classes: 3 };
const DRAWN_ON_THE_PHOTO = ["x1", "y1", "x2", "y2", "corners", "landmarks", "landmark_scores", "mask", "index"];

const isText = (value) => typeof value === "string";
const isObject = (value) => value?.constructor === Object;
const isPng = (value) => isText(value) && value.startsWith("iVBORw0KGgo");
const isList = (value, test) => Array.isArray(value) && value.every((each) => isObject(each) && test(each));
const areClasses = (value) => isList(value, ({ label, score }) => isText(label) && Number.isFinite(score));
const areBoxes = (value) => isList(value, ({ x1, y1, x2, y2 }) => [x1, y1, x2, y2].every(Number.isFinite));
const areAnswers = (value) => isObject(value) && Object.values(value).every(isObject);
const hasPng = (value) => isPng(value) || (value instanceof Object && Object.values(value).some(hasPng));
const without = (object, keys) => Object.fromEntries(Object.entries(object).filter(([key]) => !keys.includes(key)));
const quiet = (text) => element("div", { className: "quiet" }, text);

// Every box is in the original's pixels, however deep it lies.
export const boxesIn = ({ boxes, models }) => [
  ...(areBoxes(boxes) ? boxes.flatMap((box) => [box, ...boxesIn(box)]) : []),
  ...(areAnswers(models) ? Object.values(models).flatMap(boxesIn) : []),
];

// A few words for a box's tag on the photo.
export function wordsFor({ label, classes, text, models }) {
  const later = areAnswers(models) ? Object.values(models).map(wordsFor) : [];
  return [...new Set([label, areClasses(classes) && classes[0]?.label, text, ...later])].filter((each) => each && isText(each)).join(", ");
}

function scores(classes, { inBox }) {
  if (!classes.length) return quiet("No class.");
  if (inBox) {
    const [best, ...rest] = classes.slice(0, IN_A_BOX.classes).map(({ label, score }) => `${label} ${scoreText(score)}`);
    return element("div", {}, best, element("span", { className: "quiet" }, rest.map((each) => `, ${each}`).join("")));
  }
  const row = ({ label, score }) =>
    element("li", {}, element("span", { className: "label" }, label), element("span", {}, scoreText(score)), element("meter", { value: score, ariaLabel: label }));
  return element("ol", { className: "scores" }, ...classes.map(row));
}

async function boxList(boxes, scene) {
  if (!boxes.length) return quiet("Nothing found.");
  const row = async (box) => {
    const number = scene.numbers.get(box);
    const own = { label: isText(box.label) && box.label, score: Number.isFinite(box.score) && `box: ${scoreText(box.score)}` };
    const rest = without(box, [...DRAWN_ON_THE_PHOTO, ...Object.keys(own).filter((key) => own[key] || box[key] == null)]);
    const title = element("div", {}, own.label ? `${own.label} ` : null, element("span", { className: "quiet" }, own.score || ""));
    const said = await render(rest, { ...scene, inBox: true, name: `${scene.name}-${number}` });
    const tag = element("span", { className: "number" }, `#${number}`);
    return element("li", {}, tag, cutOut(scene.photo, scene.original, box), element("div", { className: "label" }, title, ...said));
  };
  const list = element("ol", { className: "list boxes", tabIndex: scene.inBox ? -1 : 0 }, ...(await Promise.all(boxes.map(row))));
  return element("div", {}, quiet(`${boxes.length} found`), list);
}

async function byModel(models, scene, { text }) {
  const section = async ([tag, answer]) => {
    const title = element("h5", {}, tag in scene.versions && !scene.inBox ? `${tag} v${scene.versions[tag]}` : tag);
    const rest = text !== undefined && answer.text === text ? without(answer, ["text"]) : answer;
    return element("section", { className: "model" }, title, ...(await render(rest, { ...scene, name: `${scene.name}-${tag}` })));
  };
  return element("div", { className: "models" }, ...(await Promise.all(Object.entries(models).map(section))));
}

// In the order in which they are shown: whether a value is what its key promises, and how to draw it.
const KNOWN = {
  error: [(error) => isText(error?.message), (error) => element("div", { className: "problem" }, ...message(error.message))],
  classes: [areClasses, scores],
  text: [isText, (text, { inBox }) => element("p", { className: inBox ? "read" : "text" }, text || "(no text)")],
  confidence: [Number.isFinite, (score) => quiet(`confidence: ${scoreText(score)}`)],
  uncropped: [Number.isFinite, (count) => element("div", { className: "warning" }, `Boxes over the limit, which later steps left out: ${count}`)],
  boxes: [(boxes, { numbers }) => areBoxes(boxes) && boxes.every((box) => numbers.has(box)), boxList],
  outputs: [isObject, async (outputs, scene) => element("div", {}, ...(await fields(outputs, scene)))],
  models: [areAnswers, byModel],
};

async function field(key, value, scene) {
  const named = (...parts) => element("div", { className: "field" }, element("span", { className: "quiet" }, `${key}: `), ...parts);
  const inner = { ...scene, name: `${scene.name}-${key}` };
  if (isPng(value)) {
    const image = await load("png", value);
    return picture(image, `${key}, ${image.naturalWidth}×${image.naturalHeight}`, inner.name, { className: key === "mask" ? "mask" : "" });
  }
  if (isObject(value) || hasPng(value)) return named(element("div", { className: "nested" }, ...(await render({ ...value }, inner))));
  const round = (_, each) => (scene.inBox && typeof each === "number" && !Number.isInteger(each) ? Number(short(each)) : each);
  const whole = isText(value) ? value : JSON.stringify(value, round, " ").replace(/\n */g, " ");
  const most = scene.inBox ? IN_A_BOX.characters : MOST_CHARACTERS;
  const text = whole.length > most ? `${whole.slice(0, most)}…` : whole;
  return named(Array.isArray(value) && !scene.inBox ? element("pre", { tabIndex: 0 }, text) : text);
}

const fields = (object, scene) => Promise.all(Object.entries(object).map(([key, value]) => field(key, value, scene)));

// `scene` has the `photo` and its `original`, the `numbers` of the boxes drawn on it, the reply's `versions`,
// and a `name` for what is saved.
export async function render(prediction, scene) {
  const known = Object.keys(KNOWN).filter((key) => KNOWN[key][0](prediction[key], scene));
  const parts = await Promise.all(known.map((key) => KNOWN[key][1](prediction[key], scene, prediction)));
  // What a user's function added comes before the long lists, where it is seen.
  const at = known.filter((key) => !["boxes", "models"].includes(key)).length;
  return [...parts.slice(0, at), ...(await fields(without(prediction, known), scene)), ...parts.slice(at)];
}
