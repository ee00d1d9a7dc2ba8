// Strings only ever become text nodes here, which is what keeps tags, labels and file names harmless.
export function element(name, properties = {}, ...children) {
  const made = Object.assign(document.createElement(name), properties);
  made.append(...children.filter((child) => child != null));
  return made;
}

export const byId = (id) => document.getElementById(id);

// The server's messages mark code with backticks.
export const message = (text) => text.split(/`([^`]+)`/).map((part, at) => (at % 2 ? element("code", {}, part) : part));

export function tell(place, text) {
  place.hidden = !text;
  fill(place, [text], () => message(text || ""));
}

export const button = (text, onclick, properties) => element("button", { type: "button", onclick, ...properties }, text);

// Left alone while `facts` stay the same, or an open list would close and a selection vanish.
export function fill(place, facts, make) {
  if (place.facts === (place.facts = JSON.stringify(facts))) return;
  place.replaceChildren(...make().filter((child) => child != null));
}

export const short = (number) => String(Number(number.toPrecision(3)));
export const percent = (part) => `${(100 * part).toFixed(1)}%`;

export const scoreText = (score) => (score >= 0 && score <= 1 ? percent(score) : short(score));
