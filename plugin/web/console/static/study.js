// The study page: switching between the overview and one frame, and marking the selected frames.
import { isTextInput } from "./console.js";
import { FrameGrid } from "./frame-grid.js";
import { showMessage } from "./messages.js";
import { ReviewForm } from "./review-form.js";
import { FrameViewer, toggleFullScreen } from "./viewer.js";

const $ = (selector, root = document) => root.querySelector(selector);
const $$ = (selector) => [...document.querySelectorAll(selector)];

const root = $(".viewer");
const reviewForm = $("#review") && new ReviewForm($("#review")); // a withdrawn study has none
const viewer = new FrameViewer($("#stage"), { onRegionLabelsChange: (regions) => updateLabels([grid.current], { regions }) });
const grid = new FrameGrid($("#overview"), { onChange: showSelection, onOpen: () => setView("frame") });
const labelClassButtons = $$("[data-label-class]");
const filterButtons = $$("[data-filter]");
let loadedFrame;

const isOverview = () => root.dataset.view === "overview";

function setView(view) {
  root.dataset.view = view;
  $("#toggle-view span").textContent = isOverview() ? "Enlarge" : "Overview";
  grid.selectFrame(grid.current);
}

function updateLabels(frames, change) {
  for (const frame of frames) {
    frame.label = { ...frame.label, ...change };
    reviewForm.setLabel(frame.id, frame.label);
    drawMark(frame);
  }
  showSelection();
}

function describeLabel({ mark, site, regions }) {
  const name = labelClassButtons.find((button) => button.dataset.labelClass === mark)?.dataset.name ?? mark;
  return [name, site, regions.length && `regions: ${regions.length}`].filter(Boolean).join(", ");
}

function drawMark(frame) {
  const tag = $(".mark", frame.tile);
  tag.textContent = describeLabel(frame.label);
  tag.className = `tag mark ${frame.label.mark ?? ""}`;
  tag.hidden = !tag.textContent;
}

async function loadFrame(frame) {
  loadedFrame = frame;
  if (!frame || !$("img", frame.tile)) return viewer.clearFrame();
  try {
    await viewer.showFrame({ ...frame, regionLabels: frame.label.regions, url: `/frames/${frame.id}.jpg`, description: frame.name });
  } catch {
    loadedFrame = undefined;
    showMessage(`${frame.name} cannot be loaded.`, "error");
  }
}

function showSelection() {
  const { current, selection } = grid;
  if (!current && !isOverview()) return setView("overview"); // which says that no frame matches
  if (!isOverview() && current !== loadedFrame) loadFrame(current);
  if (current && current === loadedFrame) viewer.setRegionLabels(current.label.regions);
  const isSingle = selection.length === 1;
  const ownLabel = isSingle && describeLabel(current.label);
  $("#frame-name").textContent = isSingle ? current.name : `${selection.length} frames selected`;
  $("#frame-result").replaceChildren(...(isSingle ? $(".caption", current.tile).cloneNode(true).childNodes : []), ownLabel ? `· Your mark: ${ownLabel}` : "");
  const getSharedValue = (key) => {
    const values = new Set(selection.map((frame) => frame.label[key] ?? ""));
    return values.size === 1 ? [...values][0] : undefined;
  };
  for (const button of labelClassButtons) button.setAttribute("aria-pressed", button.dataset.labelClass === getSharedValue("mark"));
  if (reviewForm) $("#site").value = getSharedValue("site");
  for (const button of filterButtons) {
    button.setAttribute("aria-pressed", button.dataset.filter === grid.filter);
    $("b", button).textContent = grid.countFrames(button.dataset.filter);
  }
}

document.addEventListener("keydown", (event) => {
  if (isTextInput(event)) return;
  const [columnStep, rowStep] = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] }[event.key] ?? [];
  if (rowStep && isOverview()) grid.moveSelectionByRow(rowStep, event.shiftKey);
  else if (columnStep || rowStep) grid.moveSelection(columnStep || rowStep, event.shiftKey);
  else if (event.key === "Escape" && !event.target.matches("input")) setView("overview");
  else if (event.key === "Enter" && event.target.matches("body, .tile, input")) setView(isOverview() ? "frame" : "overview");
  else return;
  event.preventDefault();
});

// After a click, Enter or Space must not press the same button again.
$(".study").addEventListener("click", (event) => event.detail && event.target.closest("button:not(.tile)")?.blur());

for (const button of labelClassButtons) {
  button.addEventListener("click", () => updateLabels(grid.selection, { mark: button.dataset.labelClass || null }));
}
$("#site")?.addEventListener("change", ({ target }) => updateLabels(grid.selection, { site: target.value || null }));
for (const button of filterButtons) button.addEventListener("click", () => grid.setFilter(button.dataset.filter));
$("#next-filter").addEventListener("click", () => {
  const filters = filterButtons.map((button) => button.dataset.filter);
  grid.setFilter(filters[(filters.indexOf(grid.filter) + 1) % filters.length]);
});
$("#next-positive").addEventListener("click", (event) => {
  // From the overview, a selected positive frame has not been seen at full size yet.
  const isUnseen = isOverview() && grid.current?.outcome === "positive";
  if (isUnseen || grid.selectPositiveFrame(event.shiftKey ? -1 : 1)) setView("frame");
  else showMessage("No frame is positive.");
});
$("#toggle-view").addEventListener("click", () => setView(isOverview() ? "frame" : "overview"));
$("#previous").addEventListener("click", () => grid.moveSelection(-1));
$("#next").addEventListener("click", () => grid.moveSelection(1));
for (const button of $$("[data-overlay]")) {
  button.addEventListener("click", () => {
    const isVisible = isOverview() || !viewer.isOverlayVisible(button.dataset.overlay);
    viewer.setOverlay(button.dataset.overlay, isVisible);
    button.setAttribute("aria-pressed", isVisible);
    if (isOverview()) setView("frame");
  });
}
$("#zoom").addEventListener("click", () => (isOverview() ? setView("frame") : viewer.cycleZoom()));
$("#full-screen").addEventListener("click", () => toggleFullScreen($(".exam")));
// Full screen hides the form, whose keys still work.
for (const type of ["input", "fullscreenchange"]) {
  document.addEventListener(type, () => {
    const outcome = $("#review")?.outcome.value.replace("_", " ");
    $("#own-conclusion").textContent = outcome ? `Your conclusion: ${outcome}` : "";
  });
}
$("#show-history").addEventListener("click", () => $("#history").showModal());

// The notice of a signature or an undo must not return with a reload.
const url = new URL(location);
url.searchParams.delete("notice");
history.replaceState(null, "", url);

for (const frame of grid.frames) {
  frame.tile.title = `${frame.name}: ${$(".caption", frame.tile).textContent.replace(/\s+/g, " ").trim()}`;
  drawMark(frame);
}
grid.current = grid.frames.find((frame) => $(".new", frame.tile));
grid.setFilter("all");
