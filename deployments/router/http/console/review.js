// The review page: its filters, and the actions on the images of the grid.
import { json, useKey } from "./api.js";
import { button, byId, element, fill, tell } from "./dom.js";
import { enlarge, focus, focusOn, guesses, movePast, selectAll, showImages, shownIds, targets, toLabel, update } from "./grid.js";

const REFRESH_MILLISECONDS = 3000;
const CLASS_KEYS = [..."1234567890"];
// With more classes, the first ten would seldom hold the right one.
const FEW_CLASSES = 20;

const [form, typed] = [byId("filters"), byId("typed")];
const changes = [];
const ownTimes = new Set();
let shown = { route: null, query: "", kind: null, classes: [] };
let turn = Promise.resolve();

const say = (text) => (byId("said").textContent = text);
const counted = (count) => `${count.toLocaleString()} image${count === 1 ? "" : "s"}`;
const options = (values) => values.map((value) => element("option", { value }, value));

// One at a time, so that quick keys reach the server in order, and no old reply undoes a newer one.
const inTurn = (work) => (turn = turn.then(work).catch((error) => {
  tell(byId("notice"), error.message);
  if (!["unauthenticated", "forbidden"].includes(error.code)) return;
  [byId("key-form").hidden, byId("review").hidden, shown.route] = [false, true, null];
  byId("key").select();
}));

async function open(takesFocus) {
  const filters = { state: "unreviewed", ...Object.fromEntries(new URLSearchParams(location.search)) };
  const { models } = await json("GET", "models");
  const tags = models.filter((each) => each.capture).map((each) => each.tag);
  const { tag = tags[0], ...rest } = filters;
  if (tag === undefined) throw new Error("No model keeps images. Add a line such as this to one's settings: capture: {to: /data/captures, below: 0.7}");
  const route = `captures/${encodeURIComponent(tag)}`;
  const query = String(new URLSearchParams(Object.entries(rest).filter(([, value]) => value)));
  fill(form.tag, tags, () => options(tags));
  const page = await json("GET", `${route}?${query}`).catch((error) => {
    if (error.code === "not_ready") setTimeout(inTurn, REFRESH_MILLISECONDS, () => open(takesFocus));
    byId("review").hidden = false; // so that another tag can be chosen
    shown.route = null;
    showImages(route, []);
    throw error;
  });
  shown = { ...page, route, query };
  const versions = [...new Set([...page.versions.map(String), filters.version].filter(Boolean))];
  fill(form.version, versions, () => [element("option", { value: "" }, "Any"), ...options(versions)]);
  for (const field of form.elements) field.value = { tag, ...filters }[field.name] ?? "";
  [byId("key-form").hidden, byId("review").hidden] = [true, false];
  [byId("next").hidden, byId("first").hidden] = [!page.next, !filters.before];
  tell(byId("notice"), null);
  tell(byId("total"), page.total ? `${counted(page.total)}, newest first.` : "No kept image fits these filters.");
  showImages(route, page.images, filters.state);
  showActions();
  if (takesFocus) focus();
}

function go(more, takesFocus) {
  history.pushState(null, "", `?${new URLSearchParams({ ...Object.fromEntries(new FormData(form)), ...more })}`);
  inTurn(() => open(takesFocus));
}

async function refresh(ids) {
  if (shown.route && ids.length) update(ids, (await json("GET", `${shown.route}?${shown.query}&ids=${ids}`)).images);
}

// `labelOf` gives an image's label, null to discard it, or undefined to leave it.
function give(labelOf) {
  const { route } = shown;
  if (!toLabel().length) return say("No image here waits for a label. To change one, move to it alone.");
  const cards = toLabel().filter((card) => labelOf(card.image) !== undefined);
  if (!cards.length) return say("There is no such label to accept here. Pick or type one.");
  const [seen, left] = [cards.map(({ image }) => image), targets().length - cards.length];
  if (!movePast(cards) && shown.next) byId("next").focus();
  for (const card of cards) card.saving++;
  say("Saving…");
  inTurn(async () => {
    // Another reviewer's label may have come since the key was pressed, and so was not seen.
    const known = (label, at) => (label?.by === "review" && !ownTimes.has(label.time) ? seen[at].label : label);
    const given = cards.map(({ image }, at) => [image.id, { label: labelOf(seen[at]), seen: known(image.label, at)?.time }]);
    const { change, time, labelled } = await json("POST", `${route}/labels`, { labels: Object.fromEntries(given) }).catch((error) => {
      say(`Not saved: ${counted(cards.length)}. ${error.message}`);
      throw error;
    });
    ownTimes.add(time);
    if (labelled.length) changes.push({ route, change });
    const missed = cards.length - labelled.length;
    const saved = `Saved: ${counted(labelled.length)}.${left ? ` Left as they were: ${left}.` : ""}`;
    say(missed ? `Somebody else had changed ${counted(missed)}, so your label was not given there. To overrule them, give it again.` : saved);
    await refresh(given.map(([id]) => id));
  }).then(() => cards.forEach((card) => card.saving--));
}

const undo = () => inTurn(async () => {
  if (!changes.length) return say("There is nothing to undo.");
  const { route, change } = changes.at(-1);
  const { ids } = await json("POST", `${route}/undo`, { change });
  changes.pop();
  await refresh(ids);
  focusOn(ids[0]);
  say(`Undone: ${counted(ids.length)}.`);
});

function remove() {
  const [ids, { route }] = [targets().map(({ image }) => image.id), shown];
  if (!ids.length || !confirm(`Delete ${counted(ids.length)} for good? This can't be undone.`)) return;
  selectAll(false);
  inTurn(async () => {
    await json("DELETE", `${route}?ids=${ids}`);
    update(ids, []);
    say(`Deleted: ${counted(ids.length)}.`);
  });
}

const takesLabels = () => !["boxes", "mask", "image"].includes(shown.kind);

function startTyping() {
  const { label, sighting } = targets()[0]?.image ?? {};
  typed.value = shown.kind === "text" ? label?.label ?? sighting?.served.label ?? "" : "";
  typed.select();
  typed.focus();
}

// Each is a key, a name and what it does.
function commands() {
  const ifLabelled = (...actions) => (takesLabels() ? actions : []);
  return [
    ...ifLabelled(["a", "Accept", () => give(({ sighting }) => sighting?.served.label ?? undefined)]),
    ["d", "Discard", () => give(() => null)],
    ["u", "Undo", undo],
    ["s", "Select all", () => selectAll()],
    ["e", "Enlarge", () => inTurn(enlarge)],
    ...ifLabelled(
      ["c", "Accept caller's", () => give(({ label }) => (label?.by === "caller" ? label.label : undefined))],
      ["t", "Type", startTyping],
    ),
    ["x", "Delete", remove],
  ];
}

// A class that is named by a digit has that key.
function classKeys() {
  const names = shown.classes.length > FEW_CLASSES ? guesses() : shown.classes.slice(0, CLASS_KEYS.length);
  const free = CLASS_KEYS.filter((key) => !names.includes(key));
  return names.map((name) => [CLASS_KEYS.includes(name) ? name : free.shift(), name, () => give(() => name)]);
}

function showActions() {
  const buttons = (actions) => actions.map(([key, name, act]) => {
    const made = button(name, act, { ariaKeyShortcuts: key });
    made.prepend(element("kbd", { ariaHidden: "true" }, key.toUpperCase()));
    return made;
  });
  fill(byId("commands"), shown.kind, () => buttons(commands()));
  fill(byId("class-keys"), classKeys().map(([, name]) => name), () => buttons(classKeys()));
  fill(byId("classes"), shown.classes, () => options(shown.classes));
  byId("typing").hidden = !takesLabels();
  typed.placeholder = shown.kind === "text" ? "The text in the image" : "A class, or part of its name";
}

function giveTyped(label) {
  if (shown.kind !== "text" && !shown.classes.includes(label)) shown.classes.push(label);
  [typed.value, byId("add").hidden] = ["", true];
  showActions();
  give(() => label);
}

// A typing slip must not become a class, so a new one takes a second step.
byId("typing").onsubmit = (event) => {
  event.preventDefault();
  const text = typed.value.trim();
  if (shown.kind === "text" || shown.classes.includes(text)) return giveTyped(text);
  if (!text) return;
  const near = shown.classes.filter((name) => name.toLowerCase().includes(text.toLowerCase()));
  if (near.length === 1 && near[0].toLowerCase() === text.toLowerCase()) return giveTyped(near[0]);
  byId("add").hidden = false;
  if (near.length === 1) {
    [byId("add").value, typed.value] = [text, near[0]];
    return say(`Press Enter for "${near[0]}", or add "${text}" as a new class.`);
  }
  byId("add").value = text;
  say(near.length ? `${near.length} classes have "${text}" in their names. Type more, or add it.` : `There is no class "${text}".`);
};
typed.oninput = () => (byId("add").hidden = true);
byId("add").onclick = ({ target }) => giveTyped(target.value);

document.onkeydown = (event) => {
  if (!shown.route || byId("viewer").open) return;
  if (event.key === "Escape") return event.target.matches("li") ? selectAll(false) : focus();
  if (event.target.matches("input, select") || event.altKey || event.repeat) return;
  const key = event.ctrlKey || event.metaKey ? { z: "u", a: "s" }[event.key] : event.key.toLowerCase();
  const act = [...commands(), ...classKeys()].find(([own]) => own === key)?.[2];
  if (!act) return;
  event.preventDefault();
  act();
};
byId("grid").addEventListener("guesses", showActions);
form.onchange = ({ target }) => go(target === form.tag ? { label: "", version: "" } : {}, false);
byId("next").onclick = () => go({ before: shown.next }, true);
byId("first").onclick = () => go({}, true);
byId("notice").onclick = () => tell(byId("notice"), null);
byId("key-form").onsubmit = (event) => {
  event.preventDefault();
  useKey(byId("key").value);
  inTurn(() => open(true));
};
onpopstate = () => inTurn(() => open(true));

await inTurn(() => open(true));
for (;;) {
  await new Promise((resume) => setTimeout(resume, REFRESH_MILLISECONDS));
  if (!document.hidden) await inTurn(() => refresh(shownIds())); // which shows other people's labels
}
