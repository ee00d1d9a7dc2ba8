// Which model and versions answer. Once a person has used a choice, only they change it.
import { byId, element, fill } from "./dom.js";

export const answers = (version) => ["ready", "idle"].includes(version.state);

let kept = false;
export const keepChoice = () => (kept = true);

export const choice = () => ({ tag: byId("tag").value, version: byId("version").value, against: byId("against").value });

function offer(select, options, chosen, gone) {
  if (chosen && !options.some(([value]) => value === chosen)) options.push([chosen, gone]);
  fill(select, options, () => options.map(([value, text]) => element("option", { value }, text)));
  select.value = chosen;
}

export function offerChoices(models) {
  // Until a model has been prepared, nobody knows whether it takes images.
  const usable = models.filter((model) => model.preprocessing || !answers(model));
  const first = usable.find((model) => model.tag === choice().tag && answers(model)) ?? usable.find(answers) ?? usable[0];
  const tag = (kept && choice().tag) || (first?.tag ?? "");
  const named = (model) => [model.tag, answers(model) ? model.tag : `${model.tag} (${model.state})`];
  offer(byId("tag"), usable.map(named), tag, `${tag} (not served)`);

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
}
