// Choosing and loading a model.
import { openChat, showControls } from "./chat.js";
import { exists, parseUrl, withDownload } from "./download.js";
import { Engine } from "./engine.js";
import { removeLeftovers } from "./storage.js";
import { showError, showStage, ui } from "./view.js";

const LOCAL_MODEL = "./model.gguf";

/** Aborting it ends the current model's download and its worker. */
let current = new AbortController();

/** @param {string} [name] The loaded model's. Without it, the page asks for one. */
function showModel(name, description = "") {
  ui.name.textContent = name ?? "Choose a model";
  ui.description.textContent = description;
  ui.setup.open = name === undefined;
}

/** @param {boolean} busy */
function showBusy(busy) {
  ui.setup.hidden = busy;
  ui.busy.hidden = !busy;
}

/** Replaces the current model. @param {File | URL} source @returns {Promise<void>} */
async function load(source) {
  // The old model goes first, since two may not fit.
  current.abort();
  const { signal } = (current = new AbortController());
  const name = source instanceof URL ? source.pathname.split("/").pop() || source.host : source.name;
  const options = { backend: ui.backend.value, greedy: ui.greedy.checked };
  showError("");
  showModel();
  showBusy(true);
  ui.chat.hidden = true;
  ui.cancel.focus();

  const start = async (/** @type {Blob} */ file) => {
    signal.throwIfAborted();
    const engine = new Engine((message) => {
      // During loading, the failed request reports it.
      if (ui.chat.hidden) return;
      showError(`The model has stopped, and must be loaded again.\n${message}`);
      showModel();
      showControls(false);
    });
    signal.onabort = () => engine.close(signal.reason);
    const progress = showStage(`Loading ${name}`);
    const model = await engine.load(file, options, (bytes) => progress(bytes, file.size));
    return { engine, model };
  };

  try {
    const { engine, model } = await (source instanceof URL
      ? withDownload(source, signal, showStage(`Downloading ${name}`), start)
      : start(source));
    signal.throwIfAborted();
    showBusy(false);
    showModel(name, model.description);
    openChat(engine, model);
    ui.status.textContent = `${name} is ready.`;
  } catch (error) {
    if (!signal.aborted) showError(`Could not load ${name}.\n${error.message}`);
    ui.status.textContent = signal.aborted ? "Cancelled." : "";
    current.abort();
    showBusy(false);
    (source instanceof URL ? ui.url : ui.file).focus();
  }
}

ui.cancel.onclick = () => current.abort();
ui.file.onchange = () => {
  const [file] = ui.file.files;
  // Otherwise picking the same file again would fire no event.
  ui.file.value = "";
  if (file) load(file);
};
ui.source.onsubmit = (/** @type {SubmitEvent} */ event) => {
  event.preventDefault();
  const url = parseUrl(ui.url.value);
  if (url) load(url);
  else showError("That is not an http or https URL.");
};

// The whole page takes a drop, because a near miss would make the browser leave it for the file.
document.ondragover = (event) => {
  if (!event.dataTransfer?.types.includes("Files")) return;
  event.preventDefault();
  ui.drop.classList.add("over");
};
document.ondragleave = () => ui.drop.classList.remove("over");
document.ondrop = (event) => {
  ui.drop.classList.remove("over");
  const file = event.dataTransfer?.files[0];
  if (!file) return;
  event.preventDefault();
  if (ui.busy.hidden) load(file);
};

const query = new URLSearchParams(location.search);
for (const option of ui.backend.options) {
  if (option.value === query.get("backend")) option.selected = true;
}
if (query.has("greedy")) ui.greedy.checked = !["0", "false"].includes(query.get("greedy"));
if (query.has("limit")) ui.limit.value = query.get("limit");
if (!ui.limit.validity.valid) ui.limit.value = ui.limit.defaultValue;

removeLeftovers();
if (query.has("model")) {
  ui.url.value = query.get("model");
  // A link alone must not make its visitor download from another site.
  const url = parseUrl(ui.url.value);
  if (url?.origin === location.origin) load(url);
} else if (await exists(LOCAL_MODEL)) {
  ui.url.value ||= LOCAL_MODEL;
}
