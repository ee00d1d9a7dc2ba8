import { showAnswers } from "./answers.js";
import { call, hasKey, useKey } from "./api.js";
import { record, showCharts } from "./charts.js";
import { byId, tell } from "./dom.js";
import { offerTags, showModels } from "./models.js";
import { showSnippets } from "./snippets.js";

const REFRESH_MILLISECONDS = 1000;

let models = [];
let files = [];
let shownTag = null;
let locked = false;

function ask(given = files) {
  files = [...given];
  const model = models.find((each) => each.tag === byId("tag").value);
  if (model) showAnswers(model, files);
}

function followTag() {
  const tag = byId("tag").value;
  showCharts(tag);
  if (tag === shownTag) return;
  shownTag = tag;
  showSnippets(tag || "TAG");
  ask();
}

function lock(problem) {
  locked = problem !== undefined;
  byId("key-form").hidden = !locked;
  byId("served").hidden = locked;
  tell(byId("key-problem"), hasKey() ? problem : null);
  if (locked) byId("key").select();
}

async function refresh() {
  try {
    const state = await (await call("models")).json();
    if (JSON.stringify(state.models) !== JSON.stringify(models) || !models.length) showModels(state.models);
    models = state.models;
    offerTags(models);
    Object.assign(byId("dashboard"), { href: state.dashboard ?? "", hidden: !state.dashboard });
    byId("metrics-link").hidden = hasKey(); // a link can't carry the key
    tell(byId("notice"), state.warnings?.join(" "));
    lock();
    record(await (await call("metrics")).text());
    followTag();
  } catch (error) {
    if (error.code === "unauthenticated") lock(error.message);
    else tell(byId("notice"), error.message);
  }
}

byId("tag").onchange = followTag;
byId("pick").onclick = () => byId("files").click();
byId("files").onchange = ({ target }) => {
  ask(target.files);
  target.value = "";
};
byId("key-form").onsubmit = async (event) => {
  event.preventDefault();
  useKey(byId("key").value);
  await refresh();
  if (!locked) byId("tag").focus();
};
document.onpaste = ({ clipboardData }) => {
  if (clipboardData.files.length) ask(clipboardData.files);
};
document.ondragover = document.ondragleave = document.ondrop = (event) => {
  event.preventDefault();
  document.body.classList.toggle("dragging", event.type === "dragover");
  if (event.type === "drop" && event.dataTransfer.files.length) ask(event.dataTransfer.files);
};

for (;;) {
  if (!document.hidden && !locked) await refresh();
  await new Promise((resume) => setTimeout(resume, REFRESH_MILLISECONDS));
}
