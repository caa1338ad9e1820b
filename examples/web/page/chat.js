// The conversation and its figures.
import { megabytes, showError, ui } from "./view.js";

const BACKENDS = { wgpu: "WebGPU", flex: "Flex (CPU)" };
const NOTES = {
  Limit: "Reached the token limit.",
  ContextFull: "The model's context is full. Start a new conversation.",
  Stopped: "Stopped.",
};

/** @type {import("./engine.js").Engine | undefined} */
let engine;

/** @param {string} className @param {string} text @returns {HTMLElement} */
function append(className, text) {
  const element = Object.assign(document.createElement("p"), { className, textContent: text });
  return ui.log.appendChild(element);
}

/** @param {import("./engine.js").Memory} memory */
function showMemory({ heap, gpu }) {
  ui.heap.textContent = megabytes(heap);
  ui.gpu.textContent = megabytes(gpu ?? 0);
  ui.gpu.parentElement.hidden = gpu === undefined;
}

/** @param {{speed?: number, latency?: number}} timing */
function showTiming({ speed, latency }) {
  ui.speed.textContent = speed?.toFixed(speed < 1 ? 2 : 1) ?? "";
  ui.latency.textContent = latency === undefined ? "" : `${latency.toFixed(2)} s`;
}

/** @param {boolean} replying */
export function showControls(replying) {
  // A button that hides would take the keyboard's place with it.
  if ([ui.send, ui.stop].includes(document.activeElement)) ui.message.focus();
  ui.send.hidden = replying;
  ui.stop.hidden = !replying;
  ui.stop.disabled = false;
  ui.send.disabled = ui.forget.disabled = replying || !engine || engine.closed;
}

/** @param {import("./engine.js").Engine} loaded @param {import("./engine.js").Loaded} model */
export function openChat(loaded, model) {
  engine = loaded;
  ui.running.textContent = BACKENDS[model.backend];
  ui.log.replaceChildren();
  showMemory(model);
  showTiming({});
  showControls(false);
  ui.chat.hidden = false;
  ui.message.focus();
}

/** @param {import("./engine.js").Engine} asked @param {string} message @returns {Promise<void>} */
async function ask(asked, message) {
  showError("");
  showTiming({});
  showControls(true);
  const question = append("user", message);
  const reply = append("reply", "");
  // Screen readers then read the whole answer, and not each piece.
  reply.setAttribute("aria-busy", "true");
  ui.scroller.scrollTop = 0;
  try {
    let latency;
    const answer = await asked.reply(message, ui.limit.valueAsNumber, (piece) => {
      reply.append(piece.text);
      latency = piece.latency;
      showTiming(piece);
    });
    const { tokens, ending, forgotten, speed } = answer;
    showTiming({ speed, latency });
    showMemory(answer);
    Object.assign(reply.dataset, { tokens: JSON.stringify(tokens), ending, speed: speed ?? 0 });
    if (forgotten) append("note", `The model forgot the ${forgotten} oldest messages to make room.`);
    if (ending in NOTES) append("note", NOTES[ending]);
  } catch (error) {
    // Whoever closed the engine has said why.
    if (!asked.closed) showError(error.message);
    // It is no part of the conversation, so it goes back to be edited.
    question.remove();
    reply.remove();
    ui.message.value ||= message;
  } finally {
    reply.normalize();
    reply.removeAttribute("aria-busy");
    showControls(false);
  }
}

ui.ask.onsubmit = (/** @type {SubmitEvent} */ event) => {
  event.preventDefault();
  const message = ui.message.value.trim();
  if (!engine || ui.send.disabled || !message) return;
  ui.message.value = "";
  ask(engine, message);
};
ui.message.onkeydown = (/** @type {KeyboardEvent} */ event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  ui.ask.requestSubmit();
};
ui.stop.onclick = () => {
  engine?.stop();
  ui.message.focus();
  ui.stop.disabled = true;
};
ui.forget.onclick = () => {
  engine?.forget();
  ui.log.replaceChildren();
  showError("");
  showTiming({});
  ui.message.focus();
};
