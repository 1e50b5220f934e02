// Saving a review. The page stays in place, so that nothing entered during a save is lost.
import { showMessage, storeLastSave } from "./messages.js";

const MIN_VIEW_MILLISECONDS = 1500;
const MAX_THUMBNAIL_WAIT_MILLISECONDS = 5000;
const VIEWED_CONTENT_KEYS = ["conclusion_id", "last_image_id", "content_revision", "finding"];
const RESULT_BY_STAGE = { olga_stage: "histology", olgim_stage: "metaplasia" };

const $ = (selector, root = document) => root.querySelector(selector);
const parsePage = (html) => new DOMParser().parseFromString(html, "text/html");

export class ReviewForm {
  #form;
  #acceptButton;
  #changedLabels = {};
  #changeCount = 0;
  #savedChangeCount = 0;
  #runningAction = null;
  #queuedButton = null;
  #isLeaving = false;
  #lockTime = performance.now();

  constructor(form) {
    this.#form = form;
    this.#acceptButton = $("[value=accept]", form);
    for (const button of form.querySelectorAll("button[value]")) button.addEventListener("click", () => this.#handleClick(button));
    form.addEventListener("submit", (event) => event.preventDefault());
    form.addEventListener("input", ({ target }) => {
      this.#applyStage(target);
      this.#recordChange();
    });
    $("#open-signing").addEventListener("click", () => $("#signing").showModal());
    addEventListener("beforeunload", (event) => this.#hasUnsavedChanges && !this.#isLeaving && event.preventDefault());
    // While the next page loads, a key would change this page and be lost.
    addEventListener("keydown", (event) => this.#isLeaving && event.stopPropagation(), true);
    this.#updateAcceptButton();
  }

  get #hasUnsavedChanges() {
    return this.#changeCount > this.#savedChangeCount;
  }

  setLabel(frameId, label) {
    this.#changedLabels[frameId] = label;
    this.#recordChange();
  }

  #applyStage({ name, value }) {
    const result = this.#form.elements[RESULT_BY_STAGE[name]];
    if (result?.hasAttribute("data-follows-stage") && value) result.value = value === "0" ? "negative" : "positive";
  }

  #recordChange() {
    this.#changeCount += 1;
    this.#updateAcceptButton();
    if ($("#messages p[role=status]")) showMessage();
    this.#disableSigning("You have unsaved changes.");
  }

  // What is signed must be what is on the screen.
  #disableSigning(reason) {
    $("#open-signing").disabled = true;
    $("#signing-hint").textContent = reason;
  }

  // Accepting must not undo a correction.
  #updateAcceptButton() {
    const button = this.#acceptButton;
    if (button) button.disabled = !["", button.dataset.outcome].includes(this.#form.outcome.value);
  }

  /** Returns whether the study has been on screen for long enough that a key can be meant for it. */
  #hasBeenViewed() {
    const isLoading = [...document.querySelectorAll(".tile img")].slice(0, 12).some((image) => !image.complete);
    const hasThumbnails = !isLoading || performance.now() > MAX_THUMBNAIL_WAIT_MILLISECONDS;
    return hasThumbnails && performance.now() - this.#lockTime > MIN_VIEW_MILLISECONDS;
  }

  /** A click during a plain save is queued. During another action it is a double tap, and is ignored. */
  async #handleClick(button) {
    if (this.#runningAction === "save") this.#queuedButton = button;
    if (this.#runningAction || this.#isLeaving) return;
    this.#runningAction = button.value;
    const canContinue = await this.#save(button.value);
    const queuedButton = this.#queuedButton;
    this.#runningAction = this.#queuedButton = null;
    if (canContinue && (queuedButton?.value !== "save" || this.#hasUnsavedChanges)) queuedButton?.click();
  }

  /** Returns true unless the save failed or left a warning that the user must read first. */
  async #save(action) {
    if (action !== "save" && !this.#changeCount && !this.#hasBeenViewed()) {
      this.#lockTime = performance.now(); // so that repeated taps never get through
      return showMessage(`Not saved: the study of ${$("h1").textContent} has only just opened. Look at it, then press the key again.`, "warning");
    }
    const changeCount = this.#changeCount;
    const labels = { ...this.#changedLabels };
    try {
      const result = await this.#post(action, labels);
      this.#savedChangeCount = changeCount;
      for (const [frameId, label] of Object.entries(labels)) {
        if (this.#changedLabels[frameId] === label) delete this.#changedLabels[frameId];
      }
      if (action === "accept" && !this.#form.outcome.value) this.#form.outcome.value = result.annotation.outcome;
      if (result.rows?.review_id) this.#recordOwnReview(result.rows.review_id);
      await this.#handleResult(action, result);
      return !result.has_disagreement && !result.is_outdated;
    } catch (error) {
      showMessage(`Not saved. ${error.message}`, "error");
    }
  }

  /** Adds this page's review to the viewed state, so that it is not taken for another tab's. */
  #recordOwnReview(reviewId) {
    const { seen } = this.#form;
    seen.value = JSON.stringify({ ...JSON.parse(seen.value), last_review_id: reviewId });
  }

  async #post(action, labels) {
    const body = new URLSearchParams([...new FormData(this.#form), ["action", action], ["labels", JSON.stringify(labels)]]);
    const response = await fetch(this.#form.getAttribute("action"), { method: "POST", body }).catch(() => {
      throw new Error("Antrum cannot be reached.");
    });
    if (response.ok) return response.json();
    if (response.status === 401) throw new Error("Your login has ended. Log in again in another tab, then save.");
    if (response.status === 403 && (await this.#renewCsrfToken())) throw new Error("Your login is new. Please save again.");
    const text = await response.text();
    throw new Error($("[role=alert]", parsePage(text))?.textContent ?? text);
  }

  async #handleResult(action, { rows, annotation, has_disagreement: hasDisagreement, is_outdated: isOutdated, next_url: nextUrl }) {
    if (action !== "save" && (rows || annotation.outcome) && !hasDisagreement && !isOutdated && !this.#hasUnsavedChanges) {
      const patient = `${$("h1").textContent} (${$(".attributes div")?.innerText.replace(/\s+/, " ") ?? "no ID"})`;
      const outcome = annotation.outcome?.replace("_", " ") ?? "no conclusion";
      storeLastSave({ text: `${rows ? "Saved" : "Already saved"}: ${patient}, ${outcome}.`, undoUrl: this.#form.dataset.undoUrl, rows });
      this.#isLeaving = document.body.inert = true;
      return location.assign(nextUrl);
    }
    const isCurrent = await this.#refreshPage().catch(() => false);
    const prefix = rows ? "Saved." : "Nothing to save.";
    if (this.#hasUnsavedChanges) showMessage(`${prefix} What you changed meanwhile is not saved yet.`, "warning");
    else if (hasDisagreement) showMessage(`${prefix} A colleague saved a different answer while you worked. Both are kept.`, "warning");
    else if (isOutdated) showMessage(`${prefix} The images or the patient details have changed since this page was opened. Reload it, and review again.`, "warning");
    else if (!isCurrent) showMessage(`${prefix} This page may be out of date. Reload it to see the study as it is now.`, "warning");
    else if (rows) showMessage("Saved. Nothing was sent.");
    else showMessage(`${prefix} ${annotation.outcome ? "You have changed nothing." : "Choose a conclusion, or skip this study with N."}`, "warning");
  }

  /** Returns the page as the server renders it now, or null if another user is logged in. */
  async #fetchPage() {
    const page = parsePage(await (await fetch(location)).text());
    return page.body.dataset.user === document.body.dataset.user ? page : null;
  }

  /** Updates what a save changes. Returns false, and updates nothing, if the images or the patient have changed. */
  async #refreshPage() {
    this.#disableSigning("Reload the page to sign.");
    const page = await this.#fetchPage();
    const [viewed, current] = [document, page].map((root) => JSON.parse($("[name=seen]", root).value));
    if (VIEWED_CONTENT_KEYS.some((key) => viewed[key] !== current[key])) return false;
    this.#form.seen.value = JSON.stringify(current);
    for (const element of document.querySelectorAll("[data-refresh]")) element.replaceChildren(...page.getElementById(element.id).childNodes);
    $("#open-signing").disabled = $("#open-signing", page).disabled;
    if (this.#hasUnsavedChanges) this.#disableSigning("You have unsaved changes.");
    return true;
  }

  async #renewCsrfToken() {
    const page = await this.#fetchPage();
    for (const input of page ? document.querySelectorAll("[name=csrf]") : []) input.value = $("[name=csrf]", page).value;
    return Boolean(page);
  }
}
