// Draws boxes and their masks over the picture, with labels that do not cover each other.

import { byId, element } from "./dom.js";
import { maskCanvas } from "./masks.js";
import { formatScore } from "./scores.js";

const layer = byId("boxes");
let drawn = [];
new ResizeObserver(placeLabels).observe(layer);

/** Hues a golden angle apart, so that neighbours differ most. */
export const phraseColour = (index) => `hsl(${50 + 137.5 * index} 90% 62%)`;

/** `detections` come best first, in pixels of an image of this width and height. Gives how many got no label. */
export function drawBoxes(detections, phrases, { width, height }) {
  drawn = detections.map(({ phrase, score, box }) => {
    const [x0, y0, x1, y1] = box.map((edge, index) => (100 * edge) / (index % 2 ? height : width));
    const colour = `--colour: ${phraseColour(phrases.indexOf(phrase))}`;
    const style = `${colour}; left: ${x0}%; top: ${y0}%; width: ${x1 - x0}%; height: ${y1 - y0}%`;
    const words = [element("span", { dir: "auto" }, phrase), element("span", {}, formatScore(score))];
    return {
      frame: element("div", { className: "box", style }),
      tag: element("div", { className: "tag", style: colour }, ...words),
    };
  });
  layer.replaceChildren(...drawn.flatMap(({ frame, tag }) => [frame, tag]).reverse());
  drawMasks(detections, phrases, { width, height });
  return placeLabels();
}

/** Under whatever is drawn already. */
export function drawMasks(detections, phrases, size) {
  const masks = detections.filter(({ mask }) => mask).map(({ mask, phrase }) => ({ mask, colour: phraseColour(phrases.indexOf(phrase)) }));
  if (masks.length) layer.prepend(maskCanvas(masks, size));
}

export function clearBoxes() {
  drawn = [];
  layer.replaceChildren();
}

/** Each label, best first, takes the first free place at its box. One that finds none is hidden. */
function placeLabels() {
  for (const { tag } of drawn) tag.hidden = false;
  const bounds = layer.getBoundingClientRect();
  const choices = drawn.map(({ frame, tag }) => placesAt(frame.getBoundingClientRect(), tag.getBoundingClientRect(), bounds));
  const taken = [];
  drawn.forEach(({ tag }, index) => {
    const place = choices[index].find((candidate) => !taken.some((other) => overlap(candidate, other)));
    tag.hidden = !place;
    if (!place) return;
    taken.push(place);
    Object.assign(tag.style, { left: `${place.x - bounds.x}px`, top: `${place.y - bounds.y}px` });
  });
  return drawn.length - taken.length;
}

/** Outside and inside each corner of a box, then a line further in. All are moved into the picture. */
function placesAt(box, { width, height }, bounds) {
  const clamp = (value, least, most) => Math.max(least, Math.min(value, most));
  return [box.top - height, box.top, box.bottom, box.bottom - height, box.top + height].flatMap((y) =>
    [box.left, box.right - width].map(
      (x) => new DOMRect(clamp(x, bounds.left, bounds.right - width), clamp(y, bounds.top, bounds.bottom - height), width, height),
    ),
  );
}

const overlap = (a, b) => Math.min(a.right - b.left, b.right - a.left, a.bottom - b.top, b.bottom - a.top) > 0.1;
