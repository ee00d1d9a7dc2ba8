// Which model and versions answer. Once a person has used a choice, only they change it.
import { byId, element, fill } from "./dom.js";

export const answers = (version) => ["ready", "idle"].includes(version.state);

const remembered = new URLSearchParams(location.search).get("tag");
let kept = remembered !== null;
let chosen = {}; // what /models says of the chosen version

export function keepChoice() {
  kept = true;
  history.replaceState(null, "", `?${new URLSearchParams({ tag: byId("tag").value })}`);
}

// Until a model has been prepared, nobody knows whether it takes images.
const mayTakeImages = (model) => Boolean(model.preprocessing) || !model.signature;

export const chosenVersion = () => chosen;
export const canSend = () => Boolean(byId("tag").value) && (kept || mayTakeImages(chosen));

export const choice = () => ({
  tag: byId("tag").value,
  version: byId("version").value,
  against: byId("against").value,
  inputs: Object.fromEntries([...byId("inputs").querySelectorAll("input")].map(({ name, value }) => [name, value])),
  takesImages: mayTakeImages(chosen),
  specs: chosen.signatures?.[chosen.signature]?.inputs ?? {},
});

function offerInputs() {
  const { tag, specs, inputs } = choice();
  const names = (chosen.preprocessing?.others ?? []).filter((name) => name in specs);
  const field = (name) => {
    const { dtype, shape } = specs[name];
    const count = (shape ?? []).slice(1).reduce((product, side) => product * side, 1);
    const placeholder = dtype === "string" ? "text" : count === 1 ? "a number" : `[${count || "some"} numbers]`;
    const input = element("input", { name, placeholder, id: `input-${name}`, value: inputs[name] ?? "" });
    return element("span", {}, element("label", { htmlFor: input.id }, name), input);
  };
  // While a model restarts, what was typed for it stays.
  if (chosen.signature || byId("inputs").tag !== tag) fill(Object.assign(byId("inputs"), { tag }), [tag, names], () => names.map(field));
}

function offer(select, options, picked, gone) {
  if (picked && !options.some(([value]) => value === picked)) options.push([picked, gone]);
  fill(select, options, () => options.map(([value, text]) => element("option", { value }, text)));
  select.value = picked;
}

export function offerChoices(models) {
  const usable = models.filter(mayTakeImages);
  const first = usable.find((model) => model.tag === choice().tag && answers(model)) ?? usable.find(answers) ?? usable[0] ?? models[0];
  const tag = (kept && (choice().tag || remembered)) || (first?.tag ?? "");
  const named = (model) => [model.tag, answers(model) ? model.tag : `${model.tag} (${model.state})`];
  offer(byId("tag"), models.map(named), tag, `${tag} (not served)`);

  const model = models.find((each) => each.tag === tag);
  const versions = (model?.versions ?? []).filter((each) => each.role && answers(each)).map(({ version }) => {
    const labels = Object.keys(model.labels).filter((name) => model.labels[name] === version);
    return [String(version), [`v${version}`, ...labels].join(", ")];
  });
  for (const [id, none] of [["version", "as traffic is split"], ["against", "nothing"]]) {
    const select = byId(id);
    if (select.tag !== tag) Object.assign(select, { tag, value: "" });
    offer(select, [["", none], ...versions], select.value, `v${select.value} (not served)`);
    select.parentElement.hidden = versions.length < 2 && !select.value;
  }
  // Left to the traffic, both sides could be the same version.
  const { version, against } = choice();
  if (against && !version) byId("version").value = versions.find(([number]) => number !== against)?.[0] ?? "";
  chosen = model?.versions.find((each) => each.role && String(each.version) === choice().version) ?? model ?? {};
  offerInputs();
}
