// A mode's exchanges so far, above the form that sends the next.

import { Call } from "./api.js";
import { Composer } from "./composer.js";
import { button, byId, duration, el } from "./dom.js";
import { diagnose } from "./failures.js";
import { lengthOf, showTimeline } from "./timeline.js";
import { Turn } from "./turn.js";
import { checkReadable } from "./uploads.js";

// Within this many pixels of its end, the log follows a growing reply.
const NEAR_END = 60;

export class Panel {
  #turns = [];
  // The exchanges that go with the next message. Any other in a conversation's log is marked.
  #history = [];
  #call = null;
  #retry = null;
  #refresh;
  #list = el("div");
  #log = el("div", { class: "log", role: "log", tabindex: 0, "aria-label": "Replies" }, this.#list);

  /** `refresh` brings the page up to date with the server, and says whether it may send. */
  constructor(id, refresh) {
    this.#refresh = refresh;
    this.element = el("section", { id, class: "panel", role: "tabpanel" }, this.#log);
    this.#followReplies();
  }

  get busy() {
    return Boolean(this.#call);
  }

  /** At first, and again when the server comes back with another model. */
  setMode(mode, model) {
    const old = this.composer;
    const actions = { send: () => this.#send(), stop: () => this.stop(), clear: () => this.#clear() };
    this.stop();
    this.#forget(this.#history.length);
    this.#retry?.remove();
    this.mode = mode;
    this.composer = new Composer(mode, model, actions);
    old?.attachments.endRecording();
    old?.element.remove();
    if (old) this.composer.restore(old.draft);
    this.#list.dataset.hint = mode.hint;
    this.element.setAttribute("aria-label", mode.title);
    this.element.append(this.composer.element);
  }

  stop() {
    this.#call?.stop();
  }

  #followReplies() {
    let end = 0;
    const observer = new ResizeObserver(() => {
      const { scrollTop, clientHeight, scrollHeight } = this.#log;
      if (end - scrollTop < NEAR_END) this.#log.scrollTop = scrollHeight;
      end = scrollHeight - clientHeight;
    });
    observer.observe(this.#list);
    observer.observe(this.#log);
  }

  #clear() {
    this.stop();
    this.#history = [];
    this.composer.report("");
    this.#remove(this.#turns);
  }

  #remove(turns) {
    for (const turn of turns) turn.remove();
    this.#turns = this.#turns.filter((turn) => !turns.includes(turn));
  }

  #forget(oldest) {
    for (const { asked, reply } of this.#history.splice(0, oldest)) {
      asked.exclude();
      reply.exclude();
    }
  }

  #setCall(call) {
    this.#call = call;
    this.composer.setBusy(this.busy);
    this.#log.setAttribute("aria-busy", this.busy);
  }

  async #send() {
    if (this.busy) return;
    const [call, { composer }] = [new Call(), this];
    this.#setCall(call);
    const input = await composer.take();
    const reply = input && (await this.#exchange(input, call));
    this.#setCall(null);
    if (!reply) return;
    const requests = await call.timeline().catch((error) => reply.note(`No timeline: ${error.message}`));
    if (requests?.length) {
      const show = () => showTimeline(requests, input.text || input.files[0].name);
      reply.footer.append(button(`Timeline · ${duration(lengthOf(requests))}`, show));
      show();
    }
  }

  /** Gives the reply, unless it has left the log. */
  async #exchange(input, call) {
    const [{ mode }, asked, reply] = [this, new Turn("asked", "You"), new Turn("reply", "Model")];
    for (const file of input.files) asked.show(input.modalityOf(file), file);
    asked.write(input.text);
    this.#retry?.remove();
    this.#turns.push(asked, reply);
    this.#list.append(asked.element, reply.element);
    this.#log.scrollTop = this.#log.scrollHeight;
    let [sent, failure] = [false, null];
    try {
      // A server with one name answers to any, so a reply would not show that it has changed.
      sent = (await this.#refresh(call.signal)) && mode === this.mode;
      if (sent) {
        await checkReadable(input.files);
        await mode.send({ ...input, model: byId("model-choice").value, history: this.#history }, call, reply);
      }
    } catch (error) {
      if (!call.signal.aborted) failure = error;
    }
    if (!this.#turns.includes(reply)) return null;
    const [stopped, unanswered] = [call.signal.aborted, reply.isEmpty];
    if (!sent || (stopped && unanswered && mode.converses)) {
      this.#remove([asked, reply]);
      this.composer.restore(input);
      if (sent) this.composer.inform("Stopped before the reply began. Your message is back below.");
      return null;
    }
    // A refused message would spoil every later one.
    const kept = mode.converses && mode === this.mode && !(failure && unanswered);
    if (kept) this.#history.push({ input, asked, reply });
    else if (mode.converses) asked.exclude();
    const refused = failure && this.#explain(failure, input, reply);
    if (!kept && (failure || (stopped && unanswered)) && (mode.converses || this.composer.isEmpty)) {
      this.composer.restore({ text: input.text, files: input.files.filter((file) => file !== refused) });
    }
    reply.finish(stopped);
    return reply;
  }

  /** Gives the attached file that is at fault, if one is. */
  #explain(failure, input, reply) {
    const earlier = this.#history.map((exchange) => exchange.input);
    const { message, advice, file, isFull } = diagnose(failure, input, earlier);
    reply.fail(message, advice);
    if (isFull) {
      this.#retry = button("Send without the oldest messages", () => {
        this.#forget(Math.ceil(this.#history.length / 2));
        this.#send();
      });
      reply.footer.append(this.#retry);
    }
    return file;
  }
}
