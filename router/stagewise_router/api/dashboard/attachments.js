// The images that go with the next message: chosen with the button, pasted, or dropped on the chat.

import { byId, html, show } from "./dom.js";

const tray = byId("attachments");
const chooser = byId("image-files");
const panel = byId("chat-panel");
const refusal = byId("attachment-error");
let limit = 0;
let attached = []; // Each has the file's `name`, and its content as a data `url`.

/** Tells how many images a prompt may have. With 0, none can be attached. */
export function setImageLimit(images) {
  limit = images;
  byId("attach").hidden = !limit;
}

/** Returns a small picture of an image. */
export const thumbnail = ({ name, url }) => html("img", { class: "thumbnail", src: url, alt: name });

/** Returns the attached images, and empties the tray. */
export function takeAttachments() {
  const taken = attached;
  setAttachments([]);
  return taken;
}

/** Puts images back into the tray, unless others have been attached meanwhile. */
export function restoreAttachments(images) {
  if (!attached.length) setAttachments(images);
}

function setAttachments(images, error = "") {
  attached = images;
  tray.replaceChildren(...images.map(removable));
  tray.hidden = !images.length;
  show(refusal, error);
  refusal.hidden = !error;
}

function removable(image) {
  const button = html("button", { "aria-label": `Remove ${image.name}`, title: "Remove" }, thumbnail(image));
  button.addEventListener("click", () => setAttachments(attached.filter((other) => other !== image)));
  return button;
}

function read(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.addEventListener("load", () => resolve({ name: file.name, url: reader.result }));
    reader.addEventListener("error", () => reject(new Error(`${file.name} cannot be read.`)));
    reader.readAsDataURL(file);
  });
}

/** Adds files to the tray. The server decides whether they are images, since a file's type may be wrong. */
async function attach(files) {
  if (attached.length + files.length > limit) {
    return setAttachments(attached, `The server's limit on images in a conversation is ${limit}.`);
  }
  try {
    const images = await Promise.all(files.map(read));
    setAttachments([...attached, ...images]);
  } catch (error) {
    setAttachments(attached, error.message);
  }
}

/** Attaches the files of a paste or a drop, and leaves any other such event to the browser. */
function receiveFiles(event, { files }) {
  if (!limit || !files.length) return;
  event.preventDefault();
  attach([...files]);
}

byId("attach").addEventListener("click", () => chooser.click());
chooser.addEventListener("change", () => {
  attach([...chooser.files]);
  chooser.value = ""; // Otherwise choosing the same file again would be no change.
});
panel.addEventListener("paste", (event) => {
  // Spreadsheets and word processors copy a picture of the selection beside its text. The text is what is meant.
  const { types } = event.clipboardData;
  const isFormattedText = types.includes("text/plain") && types.includes("text/html");
  if (!isFormattedText) receiveFiles(event, event.clipboardData);
});
panel.addEventListener("drop", (event) => receiveFiles(event, event.dataTransfer));
panel.addEventListener("dragover", (event) => {
  if (limit && event.dataTransfer.types.includes("Files")) event.preventDefault();
});
