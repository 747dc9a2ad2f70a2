// Asks the server what it serves, and keeps the page in step with that across restarts.

import { get, hasKey, setKey } from "./api.js";
import { button, byId } from "./dom.js";
import { MODES } from "./modes.js";
import { Panel } from "./panel.js";
import { showPlacement } from "./placement.js";
import { Player } from "./sound.js";

const POLL_MS = 3000;

// Those that the present model lacks stay too, hidden, so that no draft or result is lost.
const panels = new Map();
let shown = null;
let described = null;

const isLocked = () => !byId("unlock").hidden;

function choose(chosen) {
  shown = chosen;
  for (const panel of panels.values()) {
    panel.element.hidden = panel !== chosen;
    if (panel !== chosen) panel.composer.attachments.endRecording();
  }
  for (const tab of byId("tabs").children) {
    const selected = tab.getAttribute("aria-controls") === chosen.element.id;
    tab.setAttribute("aria-selected", selected);
    tab.tabIndex = selected ? 0 : -1;
  }
}

function showPanels(model) {
  const offered = model.panels.map((name) => {
    if (!panels.has(name)) {
      panels.set(name, new Panel(`panel-${name}`, refresh));
      byId("panels").append(panels.get(name).element);
    }
    panels.get(name).setMode(MODES[name](model), model);
    return panels.get(name);
  });
  const tabs = offered.map((panel, index) => {
    const keydown = ({ key }) => {
      const step = { ArrowLeft: -1, ArrowRight: 1 }[key];
      if (!step) return;
      const next = (index + step + tabs.length) % tabs.length;
      choose(offered[next]);
      tabs[next].focus();
    };
    return button(panel.mode.title, () => choose(panel), { role: "tab", "aria-controls": panel.element.id, keydown });
  });
  byId("tabs").replaceChildren(...tabs);
  choose(offered.includes(shown) ? shown : offered[0]);
}

/** A chosen adapter that has been unloaded stays chosen, so that the base does not answer for it. */
function showAdapters(name, adapters) {
  const picker = byId("model-choice");
  const chosen = picker.dataset.base === name ? picker.value : name;
  const names = [...new Set([name, ...adapters, chosen])];
  if (JSON.stringify(names) === JSON.stringify([...picker.options].map(({ value }) => value))) return;
  picker.replaceChildren(...names.map((choice) => new Option(choice, choice, false, choice === chosen)));
  picker.dataset.base = name;
  picker.hidden = names.length === 1;
}

function showModel({ ranks, adapters, ...model }) {
  showAdapters(model.name, adapters);
  const [before, now] = [described, { model: JSON.stringify(model), ranks: JSON.stringify(ranks) }];
  described = now;
  if (now.ranks !== before?.ranks) showPlacement(ranks);
  if (now.model === before?.model) return;
  byId("random").hidden = !model.random_weights;
  byId("model-name").textContent = model.name;
  document.title = `${model.name} · mstar playground`;
  showPanels(model);
  shown.composer.focus();
  if (before) shown.composer.inform(`The server now serves ${model.name}. Nothing here has been sent to it yet.`);
}

function showProblem(text) {
  if (byId("problem").textContent !== text) byId("problem").textContent = text;
  byId("problem").hidden = !text;
}

function setLocked(locked) {
  const changes = byId("playground").hidden !== locked;
  byId("unlock").hidden = !locked;
  byId("playground").hidden = locked;
  if (locked) byId("key").select();
  else if (changes) shown?.composer.focus();
}

/** False if the server wants a key that the page lacks. */
async function refresh(signal) {
  try {
    const model = await get("playground/model", signal);
    showProblem("");
    setLocked(false);
    showModel(model);
  } catch (error) {
    if (error.status === 401) {
      showProblem(hasKey() ? "The server refused that key." : "");
      setLocked(true);
    } else if (!signal?.aborted) showProblem(error.message);
  }
  return !isLocked();
}

// A locked page does not poll, since the server counts each 401 as a refused request.
async function poll() {
  if (!document.hidden && !isLocked()) await refresh();
  setTimeout(poll, POLL_MS);
}

function takeFiles(event) {
  const { files, types } = event.dataTransfer ?? event.clipboardData;
  // Office programs copy a picture of the text along with the text.
  const isText = event.type === "paste" && types.includes("text/plain") && types.includes("text/html");
  if (!files.length || isText) return;
  event.preventDefault();
  if (!isLocked()) shown?.composer.attachments.add(files);
}

document.addEventListener("paste", takeFiles);
document.addEventListener("drop", takeFiles);
document.addEventListener("dragover", (event) => event.preventDefault());
document.addEventListener("keydown", ({ key, isComposing }) => {
  if (key !== "Escape" || isComposing) return;
  Player.silence();
  for (const panel of shown?.busy ? [shown] : panels.values()) panel.stop();
});
// A double click acts once. Its second half would end a recording, or remove the next file too.
document.addEventListener(
  "click",
  (event) => {
    if (event.detail < 2 || !event.target.closest("button")) return;
    event.preventDefault();
    event.stopPropagation();
  },
  { capture: true },
);
window.addEventListener("focus", () => refresh());
byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  setKey(byId("key").value.trim());
  refresh();
});
refresh().then(() => setTimeout(poll, POLL_MS));
