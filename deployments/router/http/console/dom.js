// Strings only ever become text nodes here, which is what keeps tags, labels and file names harmless.
export function element(name, properties = {}, ...children) {
  const made = Object.assign(document.createElement(name), properties);
  made.append(...children.filter((child) => child != null));
  return made;
}

export const byId = (id) => document.getElementById(id);

export function tell(place, text) {
  place.hidden = !text;
  if (place.textContent !== (text ?? "")) place.textContent = text;
}
