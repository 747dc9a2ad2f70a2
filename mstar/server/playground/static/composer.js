// The form in which the next request is written.

import { Attachments } from "./attachments.js";
import { button, el } from "./dom.js";
import { optionFields } from "./options.js";

export class Composer {
  #mode;
  #options;
  #box;
  #send;
  #stop;
  #error = el("p", { class: "error", role: "alert", hidden: true });
  #status = el("p", { class: "notice", role: "status", hidden: true });

  constructor(mode, model, { send, stop, clear }) {
    this.#mode = mode;
    this.#options = optionFields(model.options, mode);
    this.attachments = new Attachments(mode.files ?? [], mode.single, (text) => this.report(text));
    this.#box = mode.text ? el("textarea", { "aria-label": mode.text, placeholder: mode.text, rows: 2 }) : null;
    // Two buttons, so that pressing the first again can never cancel what it sent.
    this.#send = button(mode.action, send, { class: "primary" });
    this.#stop = button("Stop", stop);
    const actions = el("div", { class: "row actions" }, button("Clear", clear), this.#stop, this.#send);
    const row = el("div", { class: "row" }, this.attachments.buttons, mode.controls ?? [], actions);
    const keydown = (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      if (event.target !== this.#box && !event.target.matches(".options input")) return;
      event.preventDefault();
      if (!event.repeat) send();
    };
    const parts = [this.#error, this.#status, this.attachments.list, this.#box, row, this.#options.element];
    this.element = el("div", { class: "composer", keydown }, parts);
    this.setBusy(false);
  }

  get draft() {
    return { text: this.#box?.value.trim() ? this.#box.value : "", files: this.attachments.files };
  }

  get isEmpty() {
    return !this.draft.text && !this.draft.files.length;
  }

  focus() {
    this.#box?.focus();
  }

  report(text) {
    Object.assign(this.#error, { textContent: text, hidden: !text });
    this.#status.hidden = true;
  }

  inform(text) {
    Object.assign(this.#status, { textContent: text, hidden: false });
  }

  setBusy(busy) {
    // A button that is really disabled would lose the keyboard's focus.
    this.#send.setAttribute("aria-disabled", busy);
    this.#stop.setAttribute("aria-disabled", !busy);
  }

  /** Empties the form and gives what it held. Gives null, and says why, if that cannot be sent. */
  async take() {
    this.report("");
    await this.attachments.endRecording();
    if (!this.#error.hidden) return null;
    const [{ text, files }, { needsText, needsFiles }] = [this.draft, this.#mode];
    try {
      if (!text && (needsText || (!files.length && this.#box))) throw new Error("Write something first.");
      if (!files.length && needsFiles) throw new Error(`Attach ${needsFiles} first.`);
      const options = this.#options.read();
      if (this.#box) this.#box.value = "";
      this.attachments.set([]);
      const modalities = await Promise.all(files.map((file) => this.attachments.modalityOf(file)));
      return { text, files, options, modalityOf: (file) => modalities[files.indexOf(file)] };
    } catch (error) {
      this.report(error.message);
      return null;
    }
  }

  /** Puts a message back, before whatever has been written since. */
  restore({ text, files }) {
    const { draft } = this;
    if (this.#box) this.#box.value = [text, draft.text].filter(Boolean).join("\n");
    this.attachments.set([]);
    this.attachments.add([...files, ...draft.files]);
  }
}
