import { byId, element } from "./dom.js";

const note = (className, text) =>
  element("tr", { className: "note" }, element("td", { className, colSpan: 8 }, text));

function versionRows(model, each) {
  const answers = ["ready", "idle"].includes(each.state);
  const labels = Object.keys(model.labels).filter((name) => answers && model.labels[name] === each.version);
  const devices = new Set(each.replicas.map(({ device, gpu }) => (device === "gpu" ? `gpu ${gpu}` : "cpu")));
  const share = answers && model.traffic[each.version];
  const cell = (text, properties) => element("td", properties, String(text || "–"));
  return [
    element(
      "tr",
      {},
      cell(model.tag),
      cell(labels.length ? `${each.version} (${labels.join(", ")})` : String(each.version)),
      cell(each.state, { className: each.state }),
      cell(share && `${share}%`),
      cell(each.engine, { title: each.engine_reason ?? "" }),
      cell([...devices].join(", ")),
      cell(String(each.replicas.length)),
      cell(each.preprocessing?.origin),
    ),
    ...(each.reason ? [note("problem", each.reason)] : []),
    ...each.warnings.map((warning) => note("warning", warning)),
  ];
}

export function showModels(models) {
  const rows = models.flatMap((model) => model.versions.flatMap((each) => versionRows(model, each)));
  byId("models").replaceChildren(...(rows.length ? rows : [note("", "No model yet: copy one into the folder.")]));
}

// Left alone while nothing changes, or an open list would close.
export function offerTags(models) {
  const select = byId("tag");
  const chosen = select.value;
  const tags = models.filter((model) => model.preprocessing).map((model) => model.tag);
  if (JSON.stringify(tags) === JSON.stringify([...select.options].map((option) => option.value))) return;
  select.replaceChildren(...tags.map((tag) => element("option", { value: tag }, tag)));
  if (tags.includes(chosen)) select.value = chosen;
}
