// The review page: one frame at a time, its prediction, and saving, skipping and undoing its label.
import * as api from "./api.js";
import { $, capitalise, showMessage } from "./dom.js";
import { isReviewHidden, requireSession, sendWithSession } from "./session.js";
import { bindTrainingDialog, renderTrainingStatus } from "./training.js";
import { FrameViewer, toggleFullScreen } from "./viewer.js";

// A frame cannot be labelled or skipped sooner, so a double tap never reaches the next frame.
const MIN_VIEW_MS = 500;
const POLL_INTERVAL_MS = { training: 2_000, idle: 60_000 };
const PAN_STEP = 0.15;
const LABEL_CLASSES = ["negative", "positive", "other", "unusable"]; // in the order of /info's labels
const ARROW_DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

const main = $("#review");
const siteSelect = $("#site");
const strategySelect = $("#strategy");
const labelButtons = [...document.querySelectorAll("[data-label-class]")];
const viewer = new FrameViewer($("#stage"), {
  overlayRoot: main,
  onRegionLabelsChange: (regions) => updateDraft({ regions }),
});

const user = await requireSession();
const undoStack = []; // of {sample, draft, savedLabel}, for each label saved on this page
let app = null; // the finding and label names with which the page was opened
let counts = null;
let current = null; // {sample, draft, prediction, isVisible, needsDiscardWarning}; draft is the unsaved site and regions
let isPointerInput = false; // whether the last input was from a pointer, and not the keyboard
let isBusy = false;
let readyTime = Infinity; // from when input applies to the current frame, as performance.now()
let readyTimer, pollTimer;

const isReady = (time = performance.now()) => !isBusy && time >= readyTime;
const getSavedDraft = ({ own_label: { site, regions } }) => ({ site, regions });
const getAcceptableClass = () =>
  current?.prediction?.finding === app?.finding.label && current?.prediction?.prediction.length ? current.prediction.outcome : null;
const hasUnsavedDraft = () => current && JSON.stringify(current.draft) !== JSON.stringify(getSavedDraft(current.sample));
const isSameLabel = (a, b) => JSON.stringify([a.mark, a.site, a.regions]) === JSON.stringify([b.mark, b.site, b.regions]);
const isFrameGone = (error) => [400, 404].includes(error.status); // its study was withdrawn, or its image removed
const isTransient = (error) => error.status === 0 || error.status >= 500;
const getClassName = (labelClass) => $(`[data-label-class=${labelClass}] span`).textContent;

function describePrediction() {
  const prediction = current?.prediction;
  if (user.blind) return "Its answers are hidden from you. Your labels are recorded as blind.";
  if (!current?.isVisible) return "";
  if (!prediction) return "No model has scored this frame.";
  if (prediction.probability === null) {
    const reason = prediction.in_scope ? capitalise(prediction.reason) : `Outside the model's scope: ${prediction.reason}`;
    return `${reason}. This is not a negative result.`;
  }
  return `Score for “${prediction.finding}”, by model ${prediction.model.slice(0, 12)}.${prediction.validated ? "" : " Research only: not validated."}`;
}

function renderPrediction() {
  const { outcome, probability = null } = current?.prediction ?? {};
  showMessage($("#prediction .badge"), outcome ? capitalise(outcome.replace("_", " ")) : "");
  $("#prediction .badge").className = `badge ${outcome ?? ""}`;
  // A model's score is never shown as certainty.
  const percent = Math.round(100 * probability);
  $("#prediction b").textContent = probability === null ? "" : percent < 1 ? "<1%" : percent > 99 ? ">99%" : `${percent}%`;
  $("#prediction-note").textContent = describePrediction();
  const acceptableClass = getAcceptableClass();
  $("#accept span").textContent = acceptableClass ? `Accept “${acceptableClass}”` : "Accept";
}

function renderControls() {
  const { sample, draft } = current ?? {};
  const canLabel = isReady() && Boolean(current?.isVisible);
  main.dataset.state = !isReady() ? "loading" : canLabel ? "ready" : current ? "unreadable" : "empty";
  main.dataset.frame = sample?.id ?? "";
  $("#frame-name").textContent = sample ? `Frame ${sample.id}` : "";
  $("#frame-details").textContent = sample
    ? `Study ${sample.study} · ${sample.site ? `${capitalise(sample.site)}, ${sample.light} light` : "No site recognised"}`
    : "";
  siteSelect.value = draft?.site ?? "";
  siteSelect.classList.toggle("corrected", Boolean(draft?.site));
  $("#region-count").textContent = `${draft?.regions.length ?? 0} of ${current?.prediction?.regions.length ?? 0} regions labelled`;
  // aria-disabled, because `disabled` would remove the keyboard focus from a button.
  for (const button of labelButtons) button.ariaDisabled = !canLabel;
  $("#accept").ariaDisabled = !canLabel || !getAcceptableClass();
  $("#correct-regions").ariaDisabled = !current?.prediction?.regions.length;
  $("#skip").ariaDisabled = !isReady() || !current;
  $("#undo").ariaDisabled = isBusy || !undoStack.length;
  if (!counts) return;
  $("#progress").hidden = false;
  Object.assign($("#progress progress"), { max: counts.total || 1, value: counts.completed });
  $("#progress span").textContent =
    `${counts.completed.toLocaleString()} of ${counts.total.toLocaleString()} images labelled · ${undoStack.length} by you on this page`;
}

function showPlaceholder(message, { canRestoreSkipped = false } = {}) {
  $("#placeholder").hidden = !message;
  $("#placeholder p").textContent = message;
  $("#restore-skipped").hidden = !canRestoreSkipped;
}

function setStatus(message) {
  $("#status").textContent = message;
}

function startViewTimer() {
  clearTimeout(readyTimer);
  readyTime = Infinity;
  // Animation frames do not run in a hidden tab, so the timer starts only once the frame is painted.
  requestAnimationFrame(() => {
    clearTimeout(readyTimer);
    readyTimer = setTimeout(() => {
      readyTime = performance.now();
      renderControls();
    }, MIN_VIEW_MS);
  });
}

function clearFrame() {
  current = null;
  viewer.clearFrame();
  showPlaceholder("");
  showMessage($("#warning"), "");
  renderPrediction();
  renderControls();
}

async function showSample(sample, draft = getSavedDraft(sample)) {
  clearFrame();
  const [image, prediction] = await Promise.allSettled([
    viewer.showFrame({ url: api.getImageUrl(sample.id), description: `Frame ${sample.id}`, regionLabels: draft.regions }),
    user.blind ? null : sendWithSession(() => api.fetchPrediction(sample.id)),
  ]);
  current = { sample, draft, prediction: prediction.value, isVisible: image.status === "fulfilled" };
  viewer.setRegions(prediction.value?.regions ?? []);
  renderPrediction();
  if (prediction.reason) $("#prediction-note").textContent = `The prediction cannot be loaded. ${prediction.reason.message}`;
  if (!current.isVisible) {
    showPlaceholder("This frame cannot be loaded, so it cannot be labelled. Check again, or skip it.");
    refreshInfo(); // an image's error has no status, and the session may have ended
  }
  startViewTimer();
}

const fetchNextSample = (options) => sendWithSession(() => api.fetchNextSample(strategySelect.value, options));

/** Shows `sample` or, if it is null, that the queue is empty. */
async function showSampleOrPlaceholder(sample) {
  if (sample) return showSample(sample);
  clearFrame();
  showPlaceholder("No frame is left for you. Any others without a label are skipped, or with a colleague.", { canRestoreSkipped: true });
  startViewTimer();
}

async function showNextSample(options = {}) {
  clearFrame();
  try {
    if (!app) await loadInfo();
    await showSampleOrPlaceholder(await fetchNextSample(options));
  } catch (error) {
    showPlaceholder(`The next frame cannot be loaded. ${error.message}`);
    startViewTimer();
  }
}

/** Returns what the user should know about a frame with the lease status `status`, or an empty string. */
function describeLeaseStatus({ held, labelled, leased_to_other: isLeasedToOther, own_label: ownLabel }) {
  const warnings = [];
  if (ownLabel.mark) warnings.push(`You had already labelled it “${getClassName(ownLabel.mark)}” in another tab or the console.`);
  else if (labelled) warnings.push("Its image or study also has another label. Labels that disagree are not trained on until the study is signed.");
  else if (isLeasedToOther) warnings.push("A colleague has been given it too.");
  if (held) warnings.push("Its study is held, and is left out of training until that is resolved.");
  return warnings.join(" ");
}

/** Renews the current frame's lease, and returns its status. If the frame is gone, removes it and returns null. */
async function renewLease() {
  const frame = current;
  const frameId = frame.sample.id;
  try {
    const status = await sendWithSession(() => api.renewLease(frameId));
    const warning = describeLeaseStatus(status);
    if (frame === current) showMessage($("#warning"), warning && `Frame ${frameId}: ${warning}`);
    return status;
  } catch (error) {
    if (!isFrameGone(error)) throw error;
    if (frame === current) {
      clearFrame();
      showPlaceholder(`Frame ${frameId} can no longer be labelled. ${error.message} Check again for the next frame.`);
    }
    return null;
  }
}

/** Runs one action at a time. If it fails, shows its error after `failurePrefix`, and the frame and draft remain. */
async function runAction(failurePrefix, action) {
  if (isBusy) return;
  isBusy = true;
  renderControls();
  showMessage($("#error"), "");
  try {
    await action();
  } catch (error) {
    showMessage($("#error"), `${failurePrefix} ${error.message}`);
  }
  isBusy = false;
  renderControls();
}

function sendLabel(frameId, { mark, site, regions }, params = {}) {
  const label = { label: mark && app.labels[LABEL_CLASSES.indexOf(mark)], site, regions };
  return sendWithSession(() => api.saveLabel(frameId, label, { finding: app.finding.label, ...params }));
}

function saveLabel(labelClass) {
  if (!current?.isVisible) return;
  const { sample, draft } = current;
  const savedLabel = { mark: labelClass, ...draft };
  runAction(`Frame ${sample.id} is not saved.`, async () => {
    let status;
    try {
      status = await renewLease();
      if (!status) return setStatus(`Frame ${sample.id} is not saved.`);
      await sendLabel(sample.id, savedLabel);
    } catch (error) {
      if (isTransient(error)) error.message += " Its corrections are kept, so choose the label again.";
      throw error;
    }
    // An equal label is from an attempt whose response was lost. Any other is what an undo restores.
    const isRetry = isSameLabel(status.own_label, savedLabel);
    undoStack.push({ sample: isRetry ? sample : status, draft, savedLabel });
    if (!status.labelled && !status.held) counts.completed = Math.min(counts.total, counts.completed + 1);
    const details = [getClassName(labelClass), draft.site && `site ${draft.site}`, draft.regions.length && `regions labelled: ${draft.regions.length}`];
    setStatus(`Saved frame ${sample.id}: ${details.filter(Boolean).join(", ")}. U undoes it.`);
    await showNextSample();
    const warning = describeLeaseStatus(status);
    showMessage($("#warning"), warning && `Saved frame ${sample.id}: ${warning}`);
  });
}

function undoLabel() {
  if (isBusy || !undoStack.length) return;
  if (current?.needsDiscardWarning && hasUnsavedDraft()) {
    current.needsDiscardWarning = false;
    return showMessage($("#error"), `Frame ${current.sample.id} has unsaved corrections. Undo again to discard them.`);
  }
  const { sample, draft, savedLabel } = undoStack.at(-1);
  runAction(`The label of frame ${sample.id} is not undone.`, async () => {
    try {
      await sendLabel(sample.id, sample.own_label, { undo: true, expected: savedLabel });
    } catch (error) {
      // These errors are permanent, and must not block earlier undos.
      if (isFrameGone(error) || error.status === 409) undoStack.pop();
      throw error;
    }
    undoStack.pop();
    setStatus(`Undid your label of frame ${sample.id}. Label it again, or skip it.`);
    await showSample(sample, draft);
    await refreshInfo(); // the image may still have another label, and so still count
    await renewLease().catch(() => {}); // the undo has succeeded, and the next poll repeats this
  });
}

function skipFrame() {
  if (!current) return;
  const frameId = current.sample.id;
  runAction(`Frame ${frameId} is not skipped.`, async () => {
    const sample = await fetchNextSample({ skip: frameId });
    setStatus(`Skipped frame ${frameId}, without a label.`);
    await showSampleOrPlaceholder(sample);
  });
}

function updateDraft(change) {
  if (current && !isBusy) {
    current.draft = { ...current.draft, ...change };
    current.needsDiscardWarning = true;
    viewer.setRegionLabels(current.draft.regions);
  }
  renderControls();
}

async function loadInfo() {
  const info = await api.fetchInfo();
  app ??= { finding: info.finding, labels: info.models.antrum.labels };
  counts = info.datastore;
  $("#finding").textContent = `Your label · ${app.finding.name}`;
  renderTrainingStatus(info.train_stats.antrum);
  renderControls();
  schedulePoll(info.train_stats.antrum.state === "running" ? POLL_INTERVAL_MS.training : POLL_INTERVAL_MS.idle);
}

function schedulePoll(intervalMs) {
  clearTimeout(pollTimer);
  pollTimer = setTimeout(refreshInfo, intervalMs);
}

/** Updates the progress, the training state and the lease. If the session has ended or changed, that hides the frame. */
async function refreshInfo() {
  try {
    await sendWithSession(loadInfo);
    if (current && !isBusy && !document.hidden) await renewLease();
  } catch {
    $("#training-summary").textContent = "Training state unknown";
    schedulePoll(5 * POLL_INTERVAL_MS.training);
  }
}

/** Calls `action` on a click, unless the click precedes the end of MIN_VIEW_MS. */
function bindFrameAction(button, action) {
  button.addEventListener("click", (event) => isReady(event.timeStamp) && action());
}

function cycleOption(select, step) {
  select.selectedIndex = (select.selectedIndex + step + select.length) % select.length;
  select.dispatchEvent(new Event("change"));
  select.blur();
}

function handleKey(event) {
  if (isReviewHidden() || $("#training").open || event.ctrlKey || event.metaKey || event.altKey) return;
  const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
  const direction = ARROW_DIRECTIONS[key];
  const isCorrectingRegions = viewer.isOverlayVisible("regions");
  const button = $(`[data-key="${CSS.escape(key)}"]`);
  const select = { s: siteSelect, m: strategySelect }[key];
  const isRegionKey = key === " " && isCorrectingRegions;
  if (direction) {
    if (event.target.closest("select")) return;
    event.preventDefault();
    if (isCorrectingRegions) viewer.moveRegionSelection(...direction);
    else viewer.panBy(direction[0] * PAN_STEP, direction[1] * PAN_STEP);
    return;
  }
  // Also stops a held Enter from clicking the focused button repeatedly.
  if (button || select || isRegionKey || (event.repeat && key === "Enter")) event.preventDefault();
  if (event.repeat) return;
  if (isRegionKey) viewer.cycleSelectedRegionLabel();
  else if (select) cycleOption(select, event.shiftKey ? -1 : 1);
  // A synthetic click has a new timeStamp, so a key that waited in the event queue is checked here.
  else if (button?.checkVisibility() && (!frameActionButtons.includes(button) || isReady(event.timeStamp))) button.click();
}

const frameActionButtons = [...labelButtons, $("#accept"), $("#skip")];
for (const button of labelButtons) bindFrameAction(button, () => saveLabel(button.dataset.labelClass));
bindFrameAction($("#accept"), () => getAcceptableClass() && saveLabel(getAcceptableClass()));
bindFrameAction($("#skip"), skipFrame);
$("#undo").addEventListener("click", undoLabel);
$("#retry").addEventListener("click", () =>
  runAction("Not loaded.", () => (current ? showSample(current.sample, current.draft) : showNextSample())),
);
$("#restore-skipped").addEventListener("click", () => runAction("Not loaded.", () => showNextSample({ restore_skipped: true })));
$("#zoom").addEventListener("click", () => viewer.cycleZoom());
$("#full-screen").addEventListener("click", () => toggleFullScreen(document.documentElement));
$("#correct-regions").addEventListener("click", (event) => event.currentTarget.ariaDisabled === "true" && event.stopImmediatePropagation());
if (user.blind) $("option.unblinded", strategySelect).remove();
else for (const button of document.querySelectorAll("[data-overlay]")) viewer.bindOverlayButton(button.dataset.overlay, button);
strategySelect.selectedIndex = Math.max(0, [...strategySelect.options].findIndex(({ value }) => value === sessionStorage.getItem("strategy")));
strategySelect.addEventListener("change", () => sessionStorage.setItem("strategy", strategySelect.value));
siteSelect.addEventListener("change", () => updateDraft({ site: siteSelect.value || null }));
// After a mouse action, Space and the arrow keys must reach the viewer, and not repeat that action.
main.addEventListener("click", (event) => event.detail && event.target.closest("button")?.blur());
for (const select of [siteSelect, strategySelect]) select.addEventListener("change", () => isPointerInput && select.blur());
for (const type of ["pointerdown", "keydown"]) document.addEventListener(type, () => (isPointerInput = type === "pointerdown"), true);
document.addEventListener("visibilitychange", () => document.hidden || refreshInfo());
addEventListener("beforeunload", (event) => !main.hidden && hasUnsavedDraft() && event.preventDefault());
document.addEventListener("keydown", handleKey);
bindTrainingDialog(user, refreshInfo);

setStatus(`Correct the site${user.blind ? "" : " or regions"} if needed, then choose a label. That saves it and shows the next frame.`);
runAction("Not loaded.", showNextSample);
