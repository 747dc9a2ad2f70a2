// What a failed request means for the person at the page, and what they can do next.

import { quotedName } from "./uploads.js";

// How the server words a prompt that is past the context, or has too many files.
const TOO_LONG = /prompt\b.* tokens|_per_request|may hold \d+ files/;

const sizeOf = (files) => files.reduce((sum, file) => sum + file.size, 0);

/** `earlier` is the input of the conversation's messages, which went with `input`. */
export function diagnose({ message, status }, input, earlier) {
  const [largest] = input.files.toSorted((a, b) => b.size - a.size);
  const carried = earlier.flatMap(({ files }) => files);
  let file = input.files.find((file) => message.includes(quotedName(file)));
  if (status === 413 && largest?.size > sizeOf(carried)) file = largest;
  for (const known of [...carried, ...input.files]) {
    message = message.replaceAll(quotedName(known), () => `“${known.name}”`);
  }
  if (file) return { message, file, advice: `“${file.name}” is no longer attached.` };
  if (status !== 413 && !(status === 400 && TOO_LONG.test(message))) return { message };
  const lower = /output tokens/.test(message) ? " A lower max_output_tokens, under Options, also makes room." : "";
  const advice = earlier.length
    ? "With this message the conversation is too long for the model. Clear starts a new one."
    : "This is too long for the model. Send less at once.";
  return { message, advice: advice + lower, isFull: earlier.length > 0 };
}
