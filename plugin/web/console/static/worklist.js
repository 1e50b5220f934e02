// The worklist's checkboxes apply at once.
for (const checkbox of document.querySelectorAll(".filters .toggle input")) {
  checkbox.addEventListener("change", () => checkbox.form.requestSubmit());
}
