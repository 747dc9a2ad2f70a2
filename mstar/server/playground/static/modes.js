// What each panel asks for, and the route that answers it.
//
// A mode has a `title`, an `action` for its button, a `hint`, the label of its `text` box if it has
// one, the modalities of its `files` and `outputs`, whether it `needsText`, what it `needsFiles` to
// be, whether it `converses`, its own `controls`, and `send`. Its `leading` options are listed
// first, and its route's `ownFields` hide the model's options of the same names.

import { Refusal, fromBase64 } from "./api.js";
import { KINDS } from "./attachments.js";
import { el, labelled, select } from "./dom.js";
import { dataUrl, form } from "./uploads.js";

// The rate of OpenAI's "pcm" format.
const PCM_RATE = 24000;
const STREAMED = { stream: true, stream_options: { include_usage: true } };

const filesOf = (model) => model.inputs.filter((modality) => modality !== "text");

function voicePicker(model) {
  const picker = select("Voice", model.voices, model.default_voice);
  return {
    controls: model.voices.length ? [labelled("Voice", picker)] : [],
    chosen: () => (picker.value ? { voice: picker.value } : {}),
  };
}

async function readChoices(events, reply, take) {
  let finishReason, tokens;
  for await (const { choices, usage } of events) {
    choices.forEach(take);
    finishReason = choices[0]?.finish_reason ?? finishReason;
    tokens = usage?.completion_tokens ?? tokens;
  }
  reply.summarise(finishReason, tokens);
}

/** Skips the blank lines or one space that follow a chat template, but keeps the indentation of code. */
function chatWriter(reply) {
  let opening = "";
  return (text) => {
    if (reply.text) return reply.write(text);
    opening += text ?? "";
    if (opening.trim()) reply.write(opening.replace(/^\s*\n|^ (?! )/, ""));
  };
}

function chat(model) {
  const [voice, speaks] = [voicePicker(model), model.outputs.includes("audio")];
  const aloud = el("input", { type: "checkbox", checked: speaks });
  // Each file is read once, since it may have left the disk by a later message.
  const urls = new WeakMap();

  async function userMessage({ text, files, modalityOf }) {
    const content = [];
    for (const file of files) {
      if (!urls.has(file)) urls.set(file, await dataUrl(file));
      const type = `${modalityOf(file)}_url`;
      content.push({ type, [type]: { url: urls.get(file) } });
    }
    if (text) content.push({ type: "text", text });
    return { role: "user", content };
  }

  return {
    title: "Chat",
    action: "Send",
    hint: model.live ? "Record what you would say. Each recording is a call of its own." : "Ask something.",
    text: "Message",
    files: filesOf(model),
    outputs: ["text", "audio"],
    converses: !model.live,
    controls: speaks ? [labelled("Speak the reply", aloud), ...voice.controls] : [],
    async send(input, call, reply) {
      const messages = [];
      for (const earlier of input.history) {
        messages.push(await userMessage(earlier.input), { role: "assistant", content: earlier.reply.text });
      }
      messages.push(await userMessage(input));
      const body = { model: input.model, messages, ...STREAMED, ...input.options };
      if (aloud.checked) {
        body.modalities = ["text", "audio"];
        body.audio = { format: "pcm16", ...voice.chosen() };
      }
      const write = chatWriter(reply);
      await readChoices(call.events("v1/chat/completions", body), reply, ({ delta }) => {
        write(delta.content);
        reply.play(fromBase64(delta.audio?.data ?? ""), PCM_RATE);
      });
    },
  };
}

const complete = () => ({
  title: "Complete",
  action: "Continue",
  hint: "The model continues your text, with no chat template.",
  text: "Text to continue",
  outputs: ["text"],
  needsText: true,
  send({ model, text, options }, call, reply) {
    const body = { model, prompt: text, ...STREAMED, ...options };
    return readChoices(call.events("v1/completions", body), reply, (choice) => reply.write(choice.text));
  },
});

function transcribe(model) {
  const translate = el("input", { type: "checkbox" });
  return {
    title: "Transcribe",
    action: "Transcribe",
    hint: "Record yourself, or attach a recording.",
    files: ["audio"],
    outputs: ["text"],
    single: true,
    needsFiles: "or record something",
    leading: ["language", "task", "context"],
    controls: model.tasks.includes("translation") ? [labelled("Translate to English", translate)] : [],
    async send({ model: name, files, options }, call, reply) {
      const path = `v1/audio/${translate.checked ? "translations" : "transcriptions"}`;
      for await (const event of call.events(path, form({ model: name, stream: true, ...options }, "file", files))) {
        reply.write(event.delta);
        if (event.usage) reply.summarise(event.finish_reason, event.usage.output_tokens);
      }
    },
  };
}

function speak(model) {
  const voice = voicePicker(model);
  return {
    title: "Speak",
    action: "Speak",
    hint: "Write something to hear. It plays as it is made.",
    text: "Text to speak",
    outputs: ["audio"],
    leading: ["speed", "language", "instructions"],
    needsText: true,
    controls: voice.controls,
    ownFields: ["response_format"],
    async send({ model: name, text, options }, call, reply) {
      const body = { model: name, input: text, response_format: "pcm", stream_format: "sse", ...voice.chosen() };
      for await (const event of call.events("v1/audio/speech", { ...body, ...options })) {
        reply.play(fromBase64(event.audio ?? ""), PCM_RATE);
        reply.summarise(event.finish_reason);
      }
    },
  };
}

function draw(model) {
  const edits = model.inputs.includes("image");
  return {
    title: "Draw",
    action: "Draw",
    hint: edits ? "Describe a picture, or attach one and say what to change." : "Describe a picture.",
    text: "Description",
    files: edits ? ["image"] : [],
    outputs: ["image"],
    leading: ["width", "height"],
    ownFields: ["response_format"],
    needsText: true,
    async send({ model: name, text, files, options }, call, reply) {
      const fields = { model: name, prompt: text, ...options };
      const { data } = await (files.length
        ? call.json("v1/images/edits", form(fields, "image", files))
        : call.json("v1/images/generations", fields));
      for (const picture of data) reply.picture(fromBase64(picture.b64_json));
    },
  };
}

function runInputs({ policy, inputs, options }) {
  const state = options.some(({ name }) => name === "robot_state");
  const further = state ? "The robot's state goes in robot_state, under Options." : "Further inputs are under Options.";
  if (policy) {
    const hint = `Write the task and attach a picture from each camera: it needs both. ${further}`;
    return { hint, text: "Task", needsText: true, needsFiles: "a camera's picture" };
  }
  const files = filesOf({ inputs }).map((modality) => KINDS[modality] ?? modality).join(" or ");
  if (!inputs.includes("text")) return { hint: `Attach ${files}. ${further}`, needsFiles: files };
  return { hint: `Write a prompt${files && `, attach ${files}, or do both`}. ${further}`, text: "Prompt" };
}

function run(model) {
  const arrays = model.outputs.filter((modality) => !["text", "audio", "image"].includes(modality));
  const output = select("Output", model.outputs, arrays[0]);
  return {
    title: "Run",
    action: "Run",
    ...runInputs(model),
    files: filesOf(model),
    outputs: model.outputs,
    leading: ["robot_state"],
    controls: model.outputs.length > 1 ? [labelled("Output", output)] : [],
    async send({ model: name, text, files, options }, call, reply) {
      const body = form({ model: name, text, output_modalities: output.value, model_kwargs: options }, "files", files);
      for await (const line of call.lines("generate", body)) {
        const { modality, data, metadata } = JSON.parse(line);
        const bytes = fromBase64(data);
        if (modality === "error") throw new Refusal(new TextDecoder().decode(bytes), metadata.status);
        if (modality === "text") reply.write(new TextDecoder().decode(bytes));
        else if (modality === "audio") reply.play(bytes, metadata.sample_rate);
        else if (metadata.shape) reply.array(modality, bytes, metadata);
        else if (bytes.length) reply.picture(bytes);
        if (modality === "text" || modality === "audio") reply.summarise(metadata.finish_reason);
      }
    },
  };
}

export const MODES = { chat, complete, transcribe, speak, draw, run };
