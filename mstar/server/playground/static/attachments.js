// The files that go with the next request: picked, dropped, pasted or recorded.

import { button, el } from "./dom.js";
import { record } from "./sound.js";

export const KINDS = { image: "a picture", audio: "a recording", video: "a video" };

/** Browsers record sound as WebM, and then call any such file a video. Its tracks name their codecs. */
async function isWebmSound(file) {
  if (file.type !== "video/webm") return false;
  const header = await file.slice(0, 65536).text().catch(() => "");
  return /A_(OPUS|VORBIS)/.test(header) && !/V_(VP|AV1|MPEG)/.test(header);
}

export class Attachments {
  files = [];
  list = el("ul", { class: "attachments", "aria-label": "Attached files" });
  buttons = [];
  #stopRecording = null;
  #switching = Promise.resolve();

  constructor(modalities, single, report) {
    Object.assign(this, { modalities, single, report });
    // A model that only listens gets a video's sound.
    this.accepted = [...new Set(modalities.includes("audio") ? [...modalities, "video"] : modalities)];
    if (!modalities.length) return;
    const picker = el("input", {
      type: "file",
      hidden: true,
      multiple: !single,
      accept: this.accepted.map((modality) => `${modality}/*`).join(","),
      change: () => {
        this.add(picker.files);
        picker.value = "";
      },
    });
    this.buttons.push(picker, button("Attach", () => picker.click()));
    if (modalities.includes("audio")) {
      this.recordButton = button("Record", () => this.#inTurn(() => this.#toggleRecording()));
      this.buttons.push(this.recordButton);
    }
  }

  /** The server reads the content, so a file of an unclear type goes as the likeliest. */
  async modalityOf(file) {
    const named = this.modalities.includes("audio") && (await isWebmSound(file)) ? "audio" : file.type.split("/")[0];
    if (this.modalities.includes(named)) return named;
    return named === "video" ? "audio" : this.modalities[0];
  }

  add(files) {
    const [taken, refusals] = [[], []];
    for (const file of files) {
      const named = file.type.split("/")[0];
      let reason;
      if (!this.modalities.length) reason = "this takes no files";
      else if (KINDS[named] && !this.accepted.includes(named)) reason = `this does not take ${KINDS[named]}`;
      else if (this.single && taken.length) reason = "this takes one file at a time";
      if (reason) refusals.push(`“${file.name}” is not attached: ${reason}.`);
      else taken.push(file);
    }
    this.set([...this.files, ...taken].slice(this.single ? -1 : 0));
    if (refusals.length) this.report(refusals.join(" "));
  }

  set(files) {
    this.files = files;
    const chip = (file) => {
      const remove = () => this.set(this.files.filter((other) => other !== file));
      const label = { "aria-label": `Remove ${file.name}` };
      return el("li", {}, el("span", {}, file.name), button("×", remove, label));
    };
    this.list.replaceChildren(...files.map(chip));
  }

  endRecording() {
    return this.#inTurn(() => this.#stopRecording && this.#toggleRecording());
  }

  // Starting waits for the user's permission, and a second click must not start a second one.
  #inTurn(work) {
    this.#switching = this.#switching.then(work).catch((error) => this.report(error.message));
    return this.#switching;
  }

  async #toggleRecording() {
    const stop = this.#stopRecording;
    this.#stopRecording = stop ? null : await record();
    this.recordButton.textContent = stop ? "Record" : "Stop recording";
    this.recordButton.classList.toggle("recording", !stop);
    if (stop) this.add([await stop()]);
  }
}
