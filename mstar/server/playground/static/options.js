// A field for each of the model's options. An empty one is not sent.

import { el, labelled } from "./dom.js";

// These have controls of their own, or give results that the page does not show.
const LEFT_OUT = ["voice", "logprobs", "timestamps", "tools", "tool_choice", "parallel_tool_calls"];
const GENERAL = ["seed", "prefix_cache", "cache_salt", "priority"];

function control({ name, kind, choices, default: usual }) {
  if (kind === "choice") {
    const unset = new Option(usual === null ? "default" : `default (${usual})`, "");
    const options = choices.map((choice) => new Option(choice, JSON.stringify(choice)));
    return el("select", { "aria-label": name }, unset, options);
  }
  const placeholder = usual ?? (kind === "json" ? "JSON" : "default");
  return el("input", { placeholder: String(placeholder), autocomplete: "off", spellcheck: "false" });
}

function parse({ name, kind }, text) {
  if (kind === "text") return text;
  if (kind === "number" && Number.isFinite(Number(text))) return Number(text);
  let value;
  try {
    value = JSON.parse(text);
  } catch {
    const wanted = kind === "json" ? 'JSON, such as [1, 2] or "text"' : "a number";
    throw new Error(`The option ${name} must be ${wanted}.`);
  }
  if (kind === "integer" && Math.abs(value) > Number.MAX_SAFE_INTEGER) {
    throw new Error(`The option ${name} is too large for a browser to send exactly.`);
  }
  return value;
}

/** A mode's `leading` options come first, and those that every model has come last. */
export function optionFields(options, { outputs, leading = [], ownFields = [] }) {
  const rank = ({ name }) => (leading.includes(name) ? leading.indexOf(name) - leading.length : +GENERAL.includes(name));
  const shown = options
    .filter(({ name }) => ![...LEFT_OUT, ...ownFields].includes(name))
    .filter(({ output }) => !output || outputs.includes(output))
    .sort((a, b) => rank(a) - rank(b));
  const fields = shown.map((option) => [option, control(option)]);
  const grid = el("div", {}, fields.map(([{ name }, field]) => labelled(name, field)));
  return {
    element: el("details", { class: "options" }, el("summary", {}, "Options"), grid),
    read() {
      const given = fields.filter(([, field]) => field.value.trim());
      return Object.fromEntries(given.map(([option, field]) => [option.name, parse(option, field.value)]));
    },
  };
}
