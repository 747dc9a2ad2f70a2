// One side of an exchange: what was asked, or what the model answered.

import { arrayFigure } from "./arrays.js";
import { button, count, el } from "./dom.js";
import { Player } from "./sound.js";

export class Turn {
  body = el("div", { class: "body" });
  footer = el("footer");
  #paragraph = null;
  #player = null;
  #urls = [];

  constructor(side, label) {
    this.element = el("article", { class: `turn ${side}`, "aria-label": label }, this.body, this.footer);
  }

  get text() {
    return this.#paragraph?.textContent ?? "";
  }

  get isEmpty() {
    return !this.body.hasChildNodes() && !this.#player;
  }

  write(text) {
    if (!text) return;
    this.#paragraph ??= this.body.appendChild(el("p", { class: "text", dir: "auto" }));
    this.#paragraph.append(text);
  }

  show(modality, file) {
    const src = this.#urlOf(file);
    const preview =
      modality === "image"
        ? el("img", { src, alt: file.name })
        : el(modality, { src, controls: true, "aria-label": file.name });
    // The server reads some formats that browsers do not.
    preview.addEventListener("error", () => preview.replaceWith(el("p", { class: "quiet" }, file.name)));
    this.body.append(preview);
    return preview;
  }

  play(bytes, rate) {
    if (!bytes.length) return;
    this.#player ??= new Player(rate);
    this.#player.play(bytes);
  }

  picture(bytes) {
    const file = new File([bytes], "picture.png", { type: "image/png" });
    const picture = this.show("image", file);
    this.body.append(el("a", { href: picture.src, target: "_blank", title: "Open at full size" }, picture));
    this.#offer(file);
  }

  array(modality, bytes, metadata) {
    this.body.append(arrayFigure(modality, bytes, metadata));
    this.#offer(new File([bytes], `${modality}-${metadata.shape.join("x")}.${metadata.dtype}`));
  }

  note(text) {
    this.footer.append(el("span", {}, text));
  }

  summarise(finishReason, tokens) {
    if (tokens) this.note(count(tokens, "token"));
    if (finishReason === "length") this.note("Cut at the length limit");
  }

  fail(message, advice) {
    this.body.append(el("div", { class: "error", role: "alert" }, el("p", {}, message), advice && el("p", {}, advice)));
  }

  exclude() {
    this.element.classList.add("excluded");
    this.note("Not in the conversation");
  }

  finish(stopped) {
    if (stopped) this.note("Stopped");
    const player = this.#player;
    if (player) {
      const hush = this.footer.appendChild(button("Stop sound", () => player.silence()));
      const file = player.finish(() => hush.remove());
      if (stopped) player.silence();
      this.show("audio", file).addEventListener("play", () => player.silence());
      this.#offer(file);
    }
    if (!stopped && this.isEmpty) this.note("The reply is empty");
  }

  remove() {
    this.#player?.silence();
    this.#urls.forEach(URL.revokeObjectURL);
    this.element.remove();
  }

  #offer(file) {
    this.footer.append(el("a", { href: this.#urlOf(file), download: file.name }, `Save ${file.name}`));
  }

  #urlOf(file) {
    this.#urls.push(URL.createObjectURL(file));
    return this.#urls.at(-1);
  }
}
