// Pictures with their boxes, which can be enlarged and saved.
import { button, byId, element } from "./dom.js";

const LETTERS = 13;
const CUT_OUT = 48;
const YELLOW = "#ffd400";

export async function load(format, base64) {
  const image = element("img", { src: `data:image/${format};base64,${base64}`, alt: "" });
  await new Promise((done) => (image.onload = image.onerror = done));
  return image;
}

// A canvas can draw only what has loaded.
export const withMasks = (boxes) => Promise.all(boxes.map(async (box) => ({ ...box, mask: typeof box.mask === "string" && (await load("png", box.mask)) })));

export function save(blob, download) {
  const href = URL.createObjectURL(blob);
  element("a", { href, download }).click();
  setTimeout(() => URL.revokeObjectURL(href));
}

const isShape = (corners) => Array.isArray(corners) && corners.every(Array.isArray);

function surface(width, height, density) {
  const [across, down] = [width, height].map((side) => Math.max(1, Math.round(side * density)));
  const context = element("canvas", { width: across, height: down }).getContext("2d");
  context.scale(density, density);
  return context;
}

// Lines and letters keep their size at any `width`. A name that would cover a neighbour gives way to its number,
// which looks unlike a name, so that it is not taken for an answer.
export function drawn(photo, original, boxes, width, density) {
  const scale = width / original.width;
  const context = surface(width, original.height * scale, density);
  context.drawImage(photo, 0, 0, width, original.height * scale);
  Object.assign(context, { font: `600 ${LETTERS}px system-ui`, textBaseline: "top" });
  context.globalAlpha = 0.55;
  for (const { x1, y1, mask } of boxes) {
    if (mask?.naturalWidth) context.drawImage(mask, ...[Math.floor(x1), Math.floor(y1), mask.naturalWidth, mask.naturalHeight].map((edge) => edge * scale));
  }
  context.globalAlpha = 1;
  for (const { x1, y1, x2, y2, corners, landmarks, landmark_scores } of boxes) {
    context.beginPath();
    for (const [x, y] of isShape(corners) ? corners : [[x1, y1], [x2, y1], [x2, y2], [x1, y2]]) context.lineTo(x * scale, y * scale);
    context.closePath();
    for (const [at, point] of Array.isArray(landmarks) ? landmarks.entries() : []) {
      if (!Array.isArray(point) || landmark_scores?.[at] < 0.5) continue;
      const [x, y] = point.map((edge) => edge * scale);
      context.moveTo(x + 2, y);
      context.arc(x, y, 2, 0, 2 * Math.PI);
    }
    for (const [strokeStyle, lineWidth] of [["#0008", 4], [YELLOW, 2]]) Object.assign(context, { strokeStyle, lineWidth }).stroke();
  }
  const tag = ({ x1, y1 }, text, colors) => {
    const [across, down] = [context.measureText(text).width + 6, LETTERS + 3];
    return { text, colors, across, down, x: Math.max(0, Math.min(x1 * scale - 1, width - across)), y: Math.max(0, y1 * scale - down) };
  };
  const meet = (a, b) => a.x < b.x + b.across && b.x < a.x + a.across && a.y < b.y + b.down && b.y < a.y + a.down;
  const tags = boxes.map((box, at) => tag(box, `#${at + 1}`, ["#222", "#fff"]));
  const shown = [];
  for (const [at, box] of boxes.entries()) {
    const named = tag(box, box.words, [YELLOW, "#000"]);
    const fits = named.text && named.across < Math.max(width / 3, (box.x2 - box.x1) * scale) && !tags.some((other, to) => to !== at && meet(named, other));
    if (fits) tags[at] = named;
    if (!shown.some((other) => meet(tags[at], other))) shown.push(tags[at]);
  }
  for (const { text, colors, x, y, across, down } of shown) {
    Object.assign(context, { fillStyle: colors[0] }).fillRect(x, y, across, down);
    Object.assign(context, { fillStyle: colors[1] }).fillText(text, x + 3, y + 2);
  }
  return context.canvas;
}

export function cutOut(photo, original, { x1, y1, x2, y2 }) {
  const [left, top, across, down] = [x1, y1, x2 - x1, y2 - y1].map((edge) => (edge * photo.naturalWidth) / original.width);
  const fit = CUT_OUT / Math.max(across, down, 1);
  const context = surface(CUT_OUT, CUT_OUT, devicePixelRatio);
  context.drawImage(photo, left, top, across, down, (CUT_OUT - across * fit) / 2, (CUT_OUT - down * fit) / 2, across * fit, down * fit);
  return context.canvas;
}

// `draw` gives a canvas of some width. Without it, the image is shown and saved as it is.
export function picture(image, caption, name, { className = "", draw } = {}) {
  const [natural, shape] = [image.naturalWidth, image.naturalWidth / image.naturalHeight];
  const frame = button(image, () => enlarge(), { className: "frame", ariaLabel: `Enlarge: ${caption}` });
  const enlarge = () => {
    // No smaller than it is, so that a phone can pan over a group photo.
    const width = Math.max(natural, Math.min(innerWidth - 64, (innerHeight - 128) * shape));
    const large = draw?.(width, devicePixelRatio) ?? image.cloneNode();
    large.style.width = `${width}px`;
    byId("viewer-title").textContent = name;
    Object.assign(byId("viewer-picture"), { className }).replaceChildren(large);
    byId("viewer").showModal();
  };
  const store = () => {
    if (draw) draw(Math.max(natural, 640 * Math.min(1, shape)), 1).toBlob((blob) => save(blob, `${name}.png`));
    else element("a", { href: image.src, download: `${name}.png` }).click(); // a canvas would lose a mask's class numbers
  };
  if (draw) {
    let drawnAt = 0;
    new ResizeObserver(() => {
      const width = Math.min(frame.clientWidth, parseFloat(getComputedStyle(frame).maxHeight) * shape);
      if (!width || width === drawnAt) return;
      drawnAt = width;
      const canvas = draw(width, devicePixelRatio);
      canvas.style.width = `${width}px`;
      requestAnimationFrame(() => frame.replaceChildren(canvas));
    }).observe(frame);
  }
  const saving = button("Save", store, { className: "small", ariaLabel: `Save: ${caption}` });
  return element("figure", { className }, frame, element("figcaption", {}, element("span", {}, caption), saving));
}
