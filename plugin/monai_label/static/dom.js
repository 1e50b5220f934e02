// Helpers for the review page's modules.
export const $ = (selector, root = document) => root.querySelector(selector);

export const capitalise = (text) => text[0].toUpperCase() + text.slice(1);

/** Sets the text of `element`, and hides it while that is empty. */
export function showMessage(element, text) {
  element.textContent = text;
  element.hidden = !text;
}
