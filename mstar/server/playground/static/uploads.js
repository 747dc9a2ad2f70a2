// Putting files into requests.

const uploadNames = new WeakMap();
let uploads = 0;

/** Real names repeat, and the server escapes them, so an error could not be traced back by one. */
function uploadName(file) {
  if (!uploadNames.has(file)) uploadNames.set(file, `upload-${++uploads}${file.name.match(/\.\w{1,8}$/) ?? ""}`);
  return uploadNames.get(file);
}

/** As it stands in the server's errors. */
export const quotedName = (file) => `'${uploadName(file)}'`;

const unreadable = (file) => new Error(`${quotedName(file)} cannot be read. It is a folder, or has been moved or changed.`);

/** `fetch` would report such a file as a broken connection. */
export async function checkReadable(files) {
  for (const file of files) {
    const reader = file.stream().getReader();
    await reader.read().catch(() => Promise.reject(unreadable(file)));
    reader.cancel();
  }
}

export function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.addEventListener("load", () => {
      const [type, data] = [file.type.split(";")[0], reader.result.split(";base64,")[1] ?? ""];
      resolve(`data:${type};name=${uploadName(file)};base64,${data}`);
    });
    reader.addEventListener("error", () => reject(unreadable(file)));
    reader.readAsDataURL(file);
  });
}

/**
 * A multipart form with `fields`, of which all but strings are written as JSON, and `files`.
 * FormData would turn each line break of a prompt into CR LF, which are other tokens.
 */
export function form(fields, fileField, files) {
  const boundary = crypto.getRandomValues(new Uint32Array(4)).join("-");
  const part = (names, body) => [`--${boundary}\r\nContent-Disposition: form-data; ${names}\r\n\r\n`, body, "\r\n"];
  const written = (value) => (typeof value === "string" ? value : JSON.stringify(value));
  const parts = [
    ...Object.entries(fields).map(([name, value]) => part(`name="${name}"`, written(value))),
    ...files.map((file) => part(`name="${fileField}"; filename="${uploadName(file)}"`, file)),
  ];
  return new Blob([...parts.flat(), `--${boundary}--\r\n`], { type: `multipart/form-data; boundary=${boundary}` });
}
