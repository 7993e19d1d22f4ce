// Draws masks, which come as COCO's compressed run lengths, on a canvas over the picture.

import { element } from "./dom.js";

const LONGEST_SIDE = 1600;
const paths = new WeakMap(); // The slider draws the same masks again and again.

/** `masks` are { mask, colour }, best first, of an image of this width and height. */
export function maskCanvas(masks, { width, height }) {
  const scale = LONGEST_SIDE / Math.max(width, height);
  const canvas = element("canvas", { className: "masks", width: Math.ceil(width * scale), height: Math.ceil(height * scale) });
  const context = canvas.getContext("2d");
  context.scale(canvas.width / width, canvas.height / height);
  for (const { mask, colour } of [...masks].reverse()) {
    if (!paths.has(mask)) paths.set(mask, pathOf(mask));
    context.fillStyle = colour;
    context.fill(paths.get(mask));
  }
  return canvas;
}

export const maskArea = ({ counts }) => runLengths(counts).reduce((sum, length, index) => sum + length * (index % 2), 0);

/** The runs go down each column in turn, and every second one is inside. */
function pathOf({ size: [height], counts }) {
  const path = new Path2D();
  let start = 0;
  runLengths(counts).forEach((length, index) => {
    const end = start + length;
    while (index % 2 && start < end) {
      const top = start % height;
      const rows = Math.min(end - start, height - top);
      path.rect(Math.floor(start / height), top, 1, rows);
      start += rows;
    }
    start = end;
  });
  return path;
}

/** A number is a series of five-bit digits, lowest first. From the fourth on, it is a difference from the last but one. */
function runLengths(counts) {
  const runs = [];
  let [value, weight] = [0, 1];
  for (const character of counts) {
    const code = character.charCodeAt(0) - 48;
    value += (code & 31) * weight;
    weight *= 32;
    if (code & 32) continue; // More digits follow.
    if (code & 16) value -= weight; // The sign.
    runs.push(runs.length > 2 ? value + runs.at(-2) : value);
    [value, weight] = [0, 1];
  }
  return runs;
}
