// Playing speech as it arrives, and recording the microphone.

const RECORDING_RATE = 24000;

/** A mono WAV file around pieces of 16-bit samples. */
function wavFile(pieces, rate, name) {
  const size = pieces.reduce((sum, piece) => sum + piece.byteLength, 0);
  const format = [new Uint16Array([1, 1]), new Uint32Array([rate, 2 * rate]), new Uint16Array([2, 16])];
  const length = (bytes) => new Uint32Array([bytes]);
  const header = ["RIFF", length(36 + size), "WAVEfmt ", length(16), ...format, "data", length(size)];
  return new File([...header, ...pieces], name, { type: "audio/wav" });
}

export class Player {
  static #current = null;
  #context = new AudioContext();
  #pieces = [];
  #rate;
  #end = 0;
  #last = null;

  static silence() {
    Player.#current?.silence();
  }

  constructor(rate) {
    this.#rate = rate;
    Player.silence();
    Player.#current = this;
  }

  play(bytes) {
    this.#pieces.push(bytes);
    if (this.#context.state === "closed") return;
    const samples = new Int16Array(bytes.buffer, 0, bytes.length >> 1);
    const buffer = new AudioBuffer({ length: samples.length, sampleRate: this.#rate });
    buffer.copyToChannel(Float32Array.from(samples, (sample) => sample / 32768), 0);
    this.#last = new AudioBufferSourceNode(this.#context, { buffer });
    this.#last.connect(this.#context.destination);
    const start = Math.max(this.#end, this.#context.currentTime + 0.05);
    this.#last.start(start);
    this.#end = start + buffer.duration;
  }

  silence() {
    if (this.#context.state !== "closed") this.#context.close();
  }

  /** All the sound as a file. What is still queued plays on. */
  finish(onSilent) {
    this.#context.addEventListener("statechange", () => this.#context.state === "closed" && onSilent());
    if (this.#context.state === "closed") onSilent();
    else if (this.#end <= this.#context.currentTime) this.silence();
    else this.#last.addEventListener("ended", () => this.silence());
    return wavFile(this.#pieces, this.#rate, "speech.wav");
  }
}

/** Starts the microphone. The function that it returns stops it, and gives a WAV file. */
export async function record() {
  if (!navigator.mediaDevices) {
    throw new Error("Browsers record only on https or localhost. Attach a file instead.");
  }
  const stream = await navigator.mediaDevices.getUserMedia({ audio: true }).catch((error) => {
    throw new Error(`The microphone is not available: ${error.message}`);
  });
  const recorder = new MediaRecorder(stream);
  const recorded = new Promise((resolve) => recorder.addEventListener("dataavailable", resolve));
  recorder.start();
  return async () => {
    recorder.stop();
    for (const track of stream.getTracks()) track.stop();
    // Each browser records in its own format, and any server reads WAV.
    const encoded = await (await recorded).data.arrayBuffer();
    const decoder = new OfflineAudioContext(1, 1, RECORDING_RATE);
    const sound = await decoder.decodeAudioData(encoded).catch(() => {
      throw new Error("The recording is too short.");
    });
    const scale = (sample) => 32767 * Math.max(-1, Math.min(1, sample));
    const samples = Int16Array.from(sound.getChannelData(0), scale);
    return wavFile([samples], RECORDING_RATE, "recording.wav");
  };
}
