// The forms of the API reference: each sends its route a request, and shows the reply and the same request for curl.

import { byId, element, lines, settings } from "./dom.js";
import { exchange, Failure, failureOf, SLOW } from "./requests.js";

const MAX_SHOWN_CHARACTERS = 20_000;

/** [name, values] for each control that is filled in. A text area gives a value for each line. */
function filledFields(form) {
  const values = (control) => {
    if (control.type === "file") return [...control.files];
    if (control.type === "checkbox") return control.checked ? ["true"] : [];
    return lines(control.value);
  };
  const fields = [...form.querySelectorAll("[name]")].map((control) => [control.name, values(control)]);
  return fields.filter(([, given]) => given.length);
}

/** Gives the options of the request, and curl's flags for the same. */
function requestOf(form) {
  const { method, json } = form.dataset;
  const fields = filledFields(form);
  if (method === "GET") return { request: { method }, flags: [] };
  const flags = settings.needsKey ? ['-H "Authorization: Bearer $VLP_API_KEY"'] : [];
  if (json !== undefined) {
    const body = JSON.stringify(Object.fromEntries(fields));
    flags.push("-H 'Content-Type: application/json'", `-d ${quoted(body)}`);
    return { request: { method, body, headers: { "Content-Type": "application/json" } }, flags };
  }
  const body = new FormData();
  for (const [name, values] of fields) {
    for (const value of values) {
      body.append(name, value);
      // With -F, curl would read a text that starts with @ or < from a file.
      flags.push(value instanceof File ? `-F ${quoted(`${name}=@${JSON.stringify(value.name)}`)}` : `--form-string ${quoted(`${name}=${value}`)}`);
    }
  }
  return { request: { method, body }, flags };
}

const quoted = (word) => `'${word.replaceAll("'", "'\\''")}'`;
const notice = (message, tone = "") => element("p", { className: `notice ${tone}` }, message);
const block = (className, text) => element("pre", { className, tabIndex: 0 }, text);

/** A browser refuses to send a file that has changed since it was chosen, and gives no reason. */
async function checkFiles(form) {
  for (const file of filledFields(form).flatMap(([, values]) => values.filter((value) => value instanceof File))) {
    await file.slice(0, 1).arrayBuffer().catch(() => {
      throw new Failure(`${file.name} has changed or moved since you chose it. Choose it again.`);
    });
  }
}

/** Gives the elements that show the outcome. */
async function send(form, signal, onSlow) {
  const { request, flags } = requestOf(form);
  const key = byId("key")?.value.trim() ?? "";
  const curl = block("curl", ["curl", ...flags, quoted(new URL(form.dataset.route, location).href)].join(" "));
  try {
    await checkFiles(form);
    const reply = await exchange(form.dataset.route, { ...request, key, signal, onSlow });
    if (!reply.response.ok || !reply.body.type.startsWith("application/json")) throw await failureOf(reply, key);
    const json = JSON.stringify(JSON.parse(await reply.body.text()), null, 2);
    const cut = json.length > MAX_SHOWN_CHARACTERS ? ". Only its start is shown: run the curl command for the rest." : "";
    return [notice(`HTTP ${reply.response.status}${cut}`, "good"), block("response", json.slice(0, MAX_SHOWN_CHARACTERS)), curl];
  } catch (error) {
    return [notice(error.status ? `HTTP ${error.status}: ${error.message}` : error.message, "bad"), curl];
  }
}

for (const form of document.forms) {
  const output = form.querySelector(".reply");
  let work = new AbortController();
  const reset = () => {
    work.abort();
    work = new AbortController();
    output.replaceChildren();
  };
  form.addEventListener("input", reset);
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    reset();
    const { signal } = work;
    output.replaceChildren(notice("Working…"));
    const outcome = await send(form, signal, () => output.replaceChildren(notice(SLOW, "warning")));
    if (signal.aborted) return;
    output.replaceChildren(...outcome);
    output.scrollIntoView({ block: "nearest" });
  });
}
