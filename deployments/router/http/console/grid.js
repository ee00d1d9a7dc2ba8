// The review page's images: what each shows, which is current, and which are selected.
import { json } from "./api.js";
import { byId, element, fill, scoreText } from "./dom.js";
import { drawn, load, withMasks } from "./pictures.js";

const THUMBNAIL = 320;
const ENLARGED = 1600;

const grid = byId("grid");
let cards = [];
let current = null;
let anchor = null;
let openState = null;
let isPastEnd = false;

const isSelected = (card) => card.ariaSelected === "true";
// Whether it still waits for a decision on this page.
const isOpen = (card) => !card.saving && card.image.state === openState;
const select = (card, selected) => (card.ariaSelected = String(selected));
const answerText = ({ label, score }) => [label === "" ? "(no text)" : label, score !== null && scoreText(score)].filter(Boolean).join(" ");

async function picture({ route, image }, side, width) {
  const got = await json("GET", `${route}/${image.id}?side=${side}`);
  const { boxes = [], classes = [] } = got.records.find((each) => each.time === image.sighting?.time)?.served?.prediction ?? {};
  const canvas = drawn(await load("jpeg", got.image), got, await withMasks(boxes), width(got), devicePixelRatio);
  return { canvas, records: got.records, guesses: classes.map(({ label }) => label) };
}

// Only what can be seen is fetched.
const watcher = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter((each) => each.isIntersecting)) {
    watcher.unobserve(target);
    picture(target, THUMBNAIL, ({ width, height }) => (THUMBNAIL * width) / Math.max(width, height)).then(
      ({ canvas, guesses }) => {
        target.guesses = guesses;
        target.firstChild.append(canvas);
        grid.dispatchEvent(new Event("guesses"));
      },
      ({ message }) => target.firstChild.append(message),
    );
  }
}, { rootMargin: "400px" });

function describe(card) {
  const { state, reasons, sighting, label } = card.image;
  const verdicts = { labelled: `✓ ${label?.label || "(no text)"}`, discarded: "Discarded", gone: "Deleted" };
  card.className = state;
  fill(card.lastChild, card.image, () => [
    ...[sighting?.served, sighting?.shadow].map((answer, isShadow) =>
      answer && element("p", {}, element("span", { className: "quiet" }, `${isShadow ? "Shadow " : ""}v${answer.version} `), answerText(answer))),
    element("p", { className: "quiet" }, reasons.join(", ")),
    element("p", { className: "verdict" }, verdicts[state] ?? (label && `Caller: ${label.label}`)),
  ]);
}

export function showImages(route, images, state) {
  watcher.disconnect();
  [openState, isPastEnd] = [state || "unreviewed", false];
  cards = images.map((image) => {
    const card = element("li", { role: "option", ariaSelected: "false", tabIndex: -1, route, image, saving: 0 }, element("div", { className: "picture" }), element("div"));
    card.dataset.id = image.id;
    describe(card);
    watcher.observe(card);
    return card;
  });
  grid.replaceChildren(...cards);
  current = anchor = cards[0];
  if (current) current.tabIndex = 0;
}

export const shownIds = () => cards.map((card) => card.image.id);

// `images` are those of `ids` that still exist.
export function update(ids, images) {
  for (const card of cards.filter((each) => ids.includes(each.image.id))) {
    card.image = images.find(({ id }) => id === card.image.id) ?? { ...card.image, state: "gone" };
    describe(card);
  }
}

export function focus(card = current) {
  if (!card) return;
  current.tabIndex = -1;
  (current = card).tabIndex = 0;
  isPastEnd = false;
  card.focus();
  grid.dispatchEvent(new Event("guesses"));
}

// The model's best classes for the outlined image.
export const guesses = () => current?.guesses ?? [];

export const focusOn = (id) => focus(cards.find((card) => card.image.id === id));
export const targets = () => (cards.some(isSelected) ? cards.filter(isSelected) : cards.filter((card) => card === current && !isPastEnd));
// Labelling many must not undo the corrections among them.
export const toLabel = () => targets().filter((card, _, all) => all.length === 1 || isOpen(card));

export function selectAll(selected = !cards.every(isSelected)) {
  for (const card of cards) select(card, selected);
}

// Returns false at the end of the page, where one key too many must not label the last image again.
export function movePast(done) {
  selectAll(false);
  const next = cards.slice(cards.indexOf(done.at(-1)) + 1).find(isOpen);
  focus((anchor = next));
  isPastEnd = !next;
  return Boolean(next);
}

function reach(card, extend) {
  if (extend) {
    const [from, to] = [anchor ?? current, card].map((each) => cards.indexOf(each)).sort((a, b) => a - b);
    cards.forEach((each, at) => select(each, from <= at && at <= to));
  } else anchor = card;
  focus(card);
}

export async function enlarge() {
  if (!current) return;
  const { canvas, records } = await picture(current, ENLARGED, ({ width }) => Math.min(Math.max(width, 480), innerWidth - 50));
  byId("viewer-title").textContent = current.image.id;
  byId("viewer-picture").replaceChildren(canvas, element("pre", {}, JSON.stringify(records, null, 2)));
  byId("viewer").showModal();
}

grid.onclick = ({ target, shiftKey }) => {
  const card = target.closest("li");
  if (!card) return;
  select(card, !isSelected(card));
  reach(card, shiftKey);
};
grid.onkeydown = (event) => {
  const columns = getComputedStyle(grid).gridTemplateColumns.split(" ").length;
  const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns, Home: -Infinity, End: Infinity }[event.key];
  if (event.altKey || !(step || event.key === " ")) return;
  event.preventDefault();
  if (step) reach(cards[Math.max(0, Math.min(cards.indexOf(current) + step, cards.length - 1))], event.shiftKey);
  else select(current, !isSelected(current));
};
