import { element } from "./dom.js";

const LONGEST_SIDE = 640;
const MASK_OPACITY = 140;

export const png = (base64, alt) => element("img", { src: `data:image/png;base64,${base64}`, alt });

async function drawMask(context, base64) {
  const { width, height } = context.canvas;
  const mask = png(base64, "");
  await mask.decode();
  const layer = element("canvas", { width, height }).getContext("2d");
  layer.imageSmoothingEnabled = false;
  layer.drawImage(mask, 0, 0, width, height);
  const pixels = layer.getImageData(0, 0, width, height);
  const { data } = pixels;
  for (let at = 0; at < data.length; at += 4) {
    data[at + 3] = data[at] || data[at + 1] || data[at + 2] ? MASK_OPACITY : 0; // black is class 0
  }
  layer.putImageData(pixels, 0, 0);
  context.drawImage(layer.canvas, 0, 0);
}

function drawBoxes(context, boxes, scale) {
  Object.assign(context, { lineWidth: 4, strokeStyle: "#ffd400", font: "bold 26px system-ui", textBaseline: "top" });
  for (const [at, { x1, y1, x2, y2 }] of boxes.entries()) {
    context.strokeRect(x1 * scale, y1 * scale, (x2 - x1) * scale, (y2 - y1) * scale);
    context.fillStyle = context.strokeStyle;
    context.fillRect(x1 * scale, y1 * scale, context.measureText(at + 1).width + 8, 28);
    context.fillStyle = "#000";
    context.fillText(at + 1, x1 * scale + 4, y1 * scale + 2);
  }
}

// The upright original with its mask or boxes. Browsers can't show every format that the server reads.
export async function photo(file, { mask, boxes }) {
  const bitmap = await createImageBitmap(file).catch(() => null);
  if (!bitmap) return mask ? png(mask, "The mask") : element("p", {}, "This browser can't show the file.");
  const scale = LONGEST_SIDE / Math.max(bitmap.width, bitmap.height);
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.max(1, Math.round(side * scale)));
  const context = element("canvas", { width, height, role: "img", ariaLabel: file.name }).getContext("2d");
  context.drawImage(bitmap, 0, 0, width, height);
  bitmap.close();
  if (mask) await drawMask(context, mask);
  if (boxes) drawBoxes(context, boxes, scale);
  return context.canvas;
}
