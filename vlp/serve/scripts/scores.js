// Scores as text and as bars. They are always decimals from 0 to 1, as in the API and in --threshold.

import { element } from "./dom.js";

const NO_FIT = 0.001;

/** Rounds down, so that a score under the threshold never reads as equal to it. */
export function formatScore(score) {
  if (score < 1e-4) return "<0.0001";
  const digits = score < 0.01 ? 4 : 2;
  return (Math.floor(score * 10 ** digits + 1e-9) / 10 ** digits).toFixed(digits);
}

/** A row with a bar whose full length is a score of 1. */
export function scoreRow(label, score, text = formatScore(score)) {
  const bar = element("div", { className: "bar", style: `width: ${100 * score}%` });
  return element(
    "li",
    {},
    element("span", { className: "label", dir: "auto" }, label),
    element("span", { className: "score number" }, text),
    element("div", { className: "track" }, bar),
  );
}

export function labelResults(predictions, scoreFunction) {
  const content = scoreList(predictions);
  if (scoreFunction === "softmax") {
    const message = predictions.length > 1
      ? "The scores add up to 1, so one label wins even if none fits."
      : "The scores add up to 1, so a lone label always wins. Add another to compare it with.";
    return { content, message, tone: predictions.length > 1 ? "" : "warning" };
  }
  if (predictions[0].score < NO_FIT) {
    const message = `No label scores even ${NO_FIT}, so perhaps none fits. Try other labels, or describe the image more fully.`;
    return { content, message, tone: "warning" };
  }
  return { content, message: "Each label is scored on its own, from 0 to 1. A label that fits can still score low." };
}

export function answerResults(predictions) {
  return { content: scoreList(predictions), message: "The best answers, each scored on its own from 0 to 1." };
}

function scoreList(predictions) {
  return element("ol", { className: "rows" }, ...predictions.map(({ label, score }) => scoreRow(label, score)));
}
