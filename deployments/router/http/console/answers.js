// The answers so far. Each keeps the model and version that gave it, whatever happens later.
import { predict } from "./api.js";
import { byId, element, message, tell } from "./dom.js";
import { MOST_FILES } from "./files.js";
import { showPrediction } from "./predictions.js";

// A browser has six connections to a server, and the looks at its state need theirs.
const AT_ONCE = 3;
const MOST_SHOWN = 2 * MOST_FILES;

let models = [];
let waiting = [];
let running = 0;
let stop = new AbortController();

const versionOf = (known, tag, number) =>
  known.find((model) => model.tag === tag)?.versions.find((each) => each.version === number && each.role);

function whyStale({ tag, version, revision }) {
  const now = versionOf(models, tag, version);
  if (now) return revision && now.revision !== revision ? `the files or settings of ${tag} v${version} have changed` : null;
  return models.find((model) => model.tag === tag)?.version == null ? null : `${tag} v${version} is no longer served`;
}

function markStale(result) {
  const why = result.sources.map(whyStale).find(Boolean);
  // With no such model just now, as during a restart, nothing new is known.
  if (why || result.sources.every(({ tag, version }) => versionOf(models, tag, version))) {
    tell(result.querySelector(".stale"), why && `Stale: ${why} since this answer. Ask again.`);
  }
}

async function answer(job) {
  const { tag, version, file, result } = job;
  const before = models;
  try {
    const reply = await predict(job, stop.signal);
    const known = (tag, version) => versionOf(before, tag, version) ?? versionOf(models, tag, version);
    const used = Object.entries({ [reply.model]: reply.version, ...reply.versions });
    const stale = element("p", { className: "warning stale", hidden: true });
    result.replaceChildren(...(await showPrediction(file.name, reply, known(reply.model, reply.version))), stale);
    result.sources = used.map(([tag, version]) => ({ tag, version, revision: known(tag, version)?.revision }));
  } catch (error) {
    const title = element("h4", {}, version ? `${tag} v${version}` : tag);
    result.replaceChildren(title, element("p", { className: "problem" }, ...message(error.message)));
  }
}

function sendMore() {
  const isOnItsWay = (tag) => ["preparing", "loading"].includes(models.find((model) => model.tag === tag)?.state);
  waiting = waiting.filter((job) => job.result.isConnected);
  for (const job of waiting.filter((job) => !isOnItsWay(job.tag)).slice(0, AT_ONCE - running)) {
    waiting.splice(waiting.indexOf(job), 1);
    running += 1;
    answer(job).finally(() => {
      running -= 1;
      sendMore();
    });
  }
}

export function followModels(latest) {
  models = latest;
  for (const result of document.querySelectorAll(".result")) if (result.sources) markStale(result);
  sendMore();
}

export function ask({ tag, version, against, inputs }, files) {
  const article = (file) => {
    const results = (against ? [version, against] : [version]).map((version) => {
      const result = element("section", { className: "result" }, element("p", { className: "waiting" }, `Waiting for ${tag}…`));
      waiting.push({ tag, version, inputs, file, result });
      return result;
    });
    const title = element("h3", {}, file.name);
    return element("article", { className: "answer" }, title, element("div", { className: "results" }, ...results));
  };
  byId("answers").prepend(...files.map(article));
  // A photo may be dropped anywhere on the page.
  const { top } = byId("answers").getBoundingClientRect();
  if (top < innerHeight / 6 || top > innerHeight * 0.75) byId("drop").scrollIntoView();
  for (const old of [...byId("answers").children].slice(MOST_SHOWN)) old.remove();
  sendMore();
}

export function clearAnswers() {
  byId("answers").replaceChildren();
  stop.abort();
  stop = new AbortController();
}
