// What all pages share: keyboard shortcuts and confirmations.
import { showLastSave } from "./messages.js";

const SELECT_KEYS = ["Tab", "Enter", " ", "Escape"];

/** Returns whether `event` is meant for a field or a dialog, and so is no shortcut. */
export function isTextInput(event) {
  if (event.ctrlKey || event.metaKey || event.altKey || document.querySelector("dialog[open]")) return true;
  const { target } = event;
  // In [data-shortcuts-only], a list that keeps the focus after a choice must not take the next key.
  if (target.matches("select")) return !target.closest("[data-shortcuts-only]") || SELECT_KEYS.includes(event.key);
  return target.matches("textarea, input:not([type=radio], [type=checkbox])");
}

// An element with data-key is activated by that key.
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && event.target.matches("textarea, select, input")) return event.target.blur();
  if (isTextInput(event)) return;
  if (event.target.matches("select") && !/^F\d/.test(event.key)) event.preventDefault();
  const target = document.querySelector(`[data-key="${CSS.escape(event.key.toLowerCase())}"]`);
  if (!target) return;
  event.preventDefault();
  if (event.repeat) return; // a key that is held down must not accept one study after another
  if (target.type === "search") target.focus();
  else if (!target.disabled) target.dispatchEvent(new MouseEvent("click", { bubbles: true, cancelable: true, shiftKey: event.shiftKey }));
});

// A form is posted once. The response to a second request would replace the first: it would report
// a conflict for a signature or an undo that has succeeded, or hide a new token.
document.addEventListener("submit", (event) => {
  const { target: form, submitter } = event;
  const question = submitter?.dataset.confirm ?? form.dataset.confirm;
  if (form.ariaBusy || (question && !confirm(question))) event.preventDefault();
  if (!event.defaultPrevented && (submitter?.formMethod || form.method) === "post") form.ariaBusy = "true";
});

// A prompt about unsaved changes may have cancelled the submission.
addEventListener("beforeunload", (event) => {
  setTimeout(() => {
    if (event.defaultPrevented) for (const form of document.forms) form.ariaBusy = null;
  });
});

showLastSave();
