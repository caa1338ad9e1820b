// Fetches a model, with progress and with errors that say what to do.
import { withFile } from "./storage.js";
import { megabytes } from "./view.js";

/** @param {string} text @returns {URL | undefined} Undefined unless it is an http(s) URL. */
export function parseUrl(text) {
  if (!text.trim() || !URL.canParse(text, location.href)) return undefined;
  const url = new URL(text, location.href);
  // On Hugging Face, /blob/ is the page about a file, and /resolve/ is the file.
  if (["huggingface.co", "hf.co"].includes(url.hostname)) {
    url.pathname = url.pathname.replace(/^((?:\/[^/]+){1,3}?)\/blob\//, "$1/resolve/");
  }
  return ["http:", "https:"].includes(url.protocol) ? url : undefined;
}

/** @param {string} url @returns {Promise<boolean>} Whether the server has such a file. */
export async function exists(url) {
  const response = await fetch(url, { method: "HEAD" }).catch(() => undefined);
  // Some servers answer every path with their index page.
  return Boolean(response?.ok && !response.headers.get("Content-Type")?.startsWith("text/html"));
}

/**
 * Downloads a file, and lends it to `use`.
 * @template T
 * @param {URL} url
 * @param {AbortSignal} signal
 * @param {(done: number, total?: number) => void} onProgress
 * @param {(file: Blob) => Promise<T>} use
 * @returns {Promise<T>}
 */
export async function withDownload(url, signal, onProgress, use) {
  // The HTTP cache would keep a second copy on disk.
  const response = await fetch(url, { signal, cache: "no-store" }).catch(() => {
    throw new Error(
      `There is no answer from ${url.host}. It may be out of reach, or may not let other sites read its files (CORS).`,
    );
  });
  if (!response.ok || !response.body) {
    throw new Error(`The server answered ${`${response.status} ${response.statusText}`.trim()}.`);
  }
  // A compressed response gives the length before decoding.
  const { headers } = response;
  const total = headers.has("Content-Encoding") ? 0 : Number(headers.get("Content-Length"));
  const reader = response.body.getReader();
  let received = 0;
  let broken = false;
  const counted = new ReadableStream({
    async pull(controller) {
      const { done, value } = await reader.read().catch((error) => {
        broken = true;
        throw error;
      });
      if (done) return controller.close();
      onProgress((received += value.length), total);
      controller.enqueue(value);
    },
    cancel: (reason) => reader.cancel(reason),
  });
  try {
    return await withFile(counted, use);
  } catch (error) {
    if (broken) throw new Error(`The download broke off after ${megabytes(received)}.`);
    if (error.name !== "QuotaExceededError") throw error;
    throw new Error("The browser has no room for it. Save the file yourself, and pick it here.");
  }
}
