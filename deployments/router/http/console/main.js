import { ask, clearAnswers, followModels } from "./answers.js";
import { hasKey, keyInUse, look, useKey } from "./api.js";
import { record, showCharts } from "./charts.js";
import { canSend, choice, chosenVersion, keepChoice, offerChoices } from "./choice.js";
import { byId, tell } from "./dom.js";
import { MOST_FILES, dropped } from "./files.js";
import { showDashboard, showModels } from "./models.js";
import { showAdvice, showSnippets } from "./snippets.js";

const REFRESH_MILLISECONDS = 1000;

let state = { models: [] };
let heardAt = null;
let live = false;
let locked = false;
let refused = false; // at the last look, and each refusal is logged and counted
let files = [];
let unsent = false;

function show() {
  offerChoices(state.models);
  document.body.classList.toggle("offline", !live);
  showModels(state, live);
  showDashboard(state.dashboard);
  showCharts(choice().tag, live);
  showSnippets(choice(), files[0]?.name);
  showAdvice(chosenVersion(), choice());
  if (unsent && canSend()) send();
}

function send() {
  unsent = !canSend();
  const tooMany = files.length > MOST_FILES && `These are the first ${MOST_FILES} images. For more, use tagserve predict.`;
  tell(byId("try-note"), unsent ? "No model takes images yet. Yours will be sent to the first that does." : tooMany);
  if (unsent) return;
  keepChoice();
  byId("again").hidden = false;
  const empty = [...byId("inputs").querySelectorAll("input")].find(({ value }) => !value);
  if (!empty) return ask(choice(), files.slice(0, MOST_FILES));
  tell(byId("try-note"), `This model also needs ${empty.name}. Fill it in, and press "Ask again".`);
  empty.focus();
}

function take(given) {
  if (!given.length) {
    tell(byId("try-note"), "There is no image file in that.");
    return byId("try-note").scrollIntoView({ block: "nearest" });
  }
  files = [...given];
  send();
  show();
}

function lock(problem) {
  const wasLocked = locked;
  locked = problem !== undefined;
  byId("key-form").hidden = !locked;
  byId("served").hidden = locked;
  tell(byId("key-problem"), hasKey() ? problem : null);
  const isTyping = wasLocked && byId("key").value.trim() !== keyInUse();
  if (locked && !isTyping) byId("key").select();
  if (wasLocked && !locked) byId("tag").focus();
}

async function refresh() {
  const key = keyInUse();
  let notice = null;
  try {
    state = JSON.parse(await look("models"));
    record(await look("metrics"));
    [live, refused, heardAt, notice] = [true, false, new Date(), state.warnings?.join(" ")];
    byId("metrics-link").hidden = hasKey(); // a link can't carry the key
    lock();
    followModels(state.models);
  } catch (error) {
    if (key !== keyInUse()) return; // the newer key has a look of its own
    live = false;
    refused = error.code === "unauthenticated";
    if (refused) lock(error.message);
    else notice = error.message + (heardAt ? ` This page shows it as of ${heardAt.toLocaleTimeString()}.` : "");
  }
  tell(byId("notice"), notice);
  show();
}

for (const id of ["tag", "version", "against"]) {
  byId(id).onchange = () => {
    keepChoice();
    show();
  };
}
byId("inputs").oninput = show;
byId("pick").onclick = () => byId("files").click();
byId("ask-again").onclick = send;
byId("clear").onclick = () => {
  clearAnswers();
  [files, unsent] = [[], false];
  tell(byId("try-note"), null);
  byId("again").hidden = true;
};
byId("files").onchange = ({ target }) => {
  if (target.files.length) take(target.files);
  target.value = "";
};
byId("key-form").onsubmit = (event) => {
  event.preventDefault();
  useKey(byId("key").value);
  refresh();
};
document.onpaste = ({ clipboardData }) => {
  if (clipboardData.files.length && !locked) take(clipboardData.files);
};
document.ondragover = document.ondragleave = document.ondrop = async (event) => {
  event.preventDefault();
  document.body.classList.toggle("dragging", event.type === "dragover");
  if (event.type === "drop" && !locked) take(await dropped(event.dataTransfer));
};

for (;;) {
  // While the key is refused, this notices a restart, which may have changed the keys.
  if (refused) await look("healthz").catch(() => (refused = false));
  if (document.hidden) refused = false;
  else if (!refused) await refresh();
  await new Promise((resume) => setTimeout(resume, REFRESH_MILLISECONDS));
}
