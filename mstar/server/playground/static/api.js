// Talking to the server that served the page.

const KEY = "mstar-api-key";

export class Refusal extends Error {
  constructor(message, status) {
    super(status ? `${message} (${status})` : message);
    this.status = status;
  }
}

export const setKey = (key) => sessionStorage.setItem(KEY, key);
export const hasKey = () => Boolean(sessionStorage.getItem(KEY));

function authorization() {
  // A header holds bytes, and the server compares them as UTF-8.
  const bytes = new TextEncoder().encode(sessionStorage.getItem(KEY) ?? "");
  return bytes.length ? { Authorization: `Bearer ${String.fromCharCode(...bytes)}` } : {};
}

function unreachable(error) {
  throw error.name === "AbortError" ? error : new Error("The connection to the server failed.");
}

function send(path, init = {}) {
  // Another site's page cannot send this header, so it marks ours behind any proxy.
  const headers = { ...init.headers, ...authorization(), "X-Mstar-Page": "1" };
  return fetch(`../${path}`, { ...init, headers }).catch(unreachable);
}

async function checked(response) {
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  throw new Refusal(body.error?.message ?? body.detail ?? response.statusText, response.status);
}

export const get = async (path, signal) => (await checked(await send(path, { signal }))).json();

export const fromBase64 = (text) => Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));

/** One request to the model, which can be stopped and has a timeline. */
export class Call {
  #controller = new AbortController();
  #timeline = null;

  get signal() {
    return this.#controller.signal;
  }

  stop() {
    this.#controller.abort();
  }

  async post(path, body) {
    const headers = { "X-Mstar-Timeline": "true" };
    if (!(body instanceof Blob)) {
      headers["Content-Type"] = "application/json";
      body = JSON.stringify(body);
    }
    const response = await send(path, { method: "POST", headers, body, signal: this.signal });
    this.#timeline = response.headers.get("X-Mstar-Timeline");
    return checked(response);
  }

  async json(path, body) {
    return (await this.post(path, body)).json().catch(unreachable);
  }

  async *lines(path, body) {
    const response = await this.post(path, body);
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    for (let held = ""; ; ) {
      const { value, done } = await reader.read().catch(unreachable);
      if (done) return;
      // Only the new text is searched, since one line may be megabytes long.
      const pieces = value.split("\n");
      pieces[0] = held + pieces[0];
      held = pieces.pop();
      yield* pieces.filter(Boolean);
    }
  }

  async *events(path, body) {
    for await (const line of this.lines(path, body)) {
      if (!line.startsWith("data: ") || line === "data: [DONE]") continue;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Refusal(event.error.message);
      yield event;
    }
  }

  /** Undefined if the request never reached the engine. */
  async timeline() {
    return this.#timeline ? (await get(`timelines/${this.#timeline}`)).requests : undefined;
  }
}
