// What the parts of the page share. Text reaches the page only as text nodes, never as markup.

/** @type {Record<string, any>} The page's elements, by id. */
export const ui = Object.fromEntries([...document.querySelectorAll("[id]")].map((e) => [e.id, e]));

/** @param {number} bytes @returns {string} */
export function megabytes(bytes) {
  return `${(bytes / 1e6).toFixed(1)} MB`;
}

/** @param {string} text The empty string clears the error. */
export function showError(text) {
  ui.error.textContent = text;
}

/**
 * Starts a stage of loading.
 * @param {string} stage
 * @returns {(done: number, total?: number) => void} Shows its progress, in bytes.
 */
export function showStage(stage) {
  ui.stage.textContent = ui.status.textContent = stage;
  ui.amount.textContent = "";
  ui.progress.removeAttribute("value");
  return (done, total) => {
    if (total && done <= total) {
      const percent = Math.floor((100 * done) / total);
      ui.amount.textContent = `${megabytes(done)} of ${megabytes(total)} (${percent}%)`;
      ui.progress.value = done / total;
    } else {
      ui.amount.textContent = megabytes(done);
      ui.progress.removeAttribute("value");
    }
  };
}
