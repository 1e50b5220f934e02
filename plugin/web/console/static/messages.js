// Messages about the user's last action, including a save that the previous page made.

const STORAGE_KEY = "lastSave";
const MAX_AGE_MILLISECONDS = 60_000;

export function createElement(name, properties = {}, ...children) {
  const element = Object.assign(document.createElement(name), properties);
  element.append(...children);
  return element;
}

/** Replaces the study page's message. `level` is "", "warning" or "error". Without `text`, clears it. */
export function showMessage(text = "", level = "") {
  const container = document.querySelector("#messages");
  container.querySelector("p")?.remove();
  if (text) container.prepend(createElement("p", { className: `notice ${level}`, role: level ? "alert" : "status" }, text));
}

/** Keeps `save`, which is {text, undoUrl, rows}, for the next page to show. */
export function storeLastSave(save) {
  sessionStorage.setItem(STORAGE_KEY, JSON.stringify({ ...save, user: document.body.dataset.user, time: Date.now() }));
}

/** Names the study that the previous page saved, with a button that undoes the save. */
export function showLastSave() {
  const save = JSON.parse(sessionStorage.getItem(STORAGE_KEY));
  sessionStorage.removeItem(STORAGE_KEY); // it names a patient
  if (!save || save.user !== document.body.dataset.user || Date.now() - save.time > MAX_AGE_MILLISECONDS) return;
  const form = createElement("form", { id: "last-save", className: "notice", method: "post", action: save.undoUrl }, createElement("span", { role: "status" }, save.text));
  if (save.rows) {
    const fields = { csrf: document.querySelector("[name=csrf]").value, rows: JSON.stringify(save.rows) };
    const button = createElement("button", { className: "small" }, "Undo ", createElement("kbd", {}, "B"));
    button.dataset.key = "b";
    form.append(button, ...Object.entries(fields).map(([name, value]) => createElement("input", { type: "hidden", name, value })));
  }
  (document.querySelector("#messages") ?? document.querySelector("main")).prepend(form);
}
