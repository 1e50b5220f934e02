// The overview of a study's frames: their filter, their selection and the size of their tiles.

const TILE_SIZES = [256, 208, 176, 152, 132, 116, 104, 94, 86, 78, 72, 66, 60, 56, 52, 48, 44];

const FILTERS = {
  all: () => true,
  positive: (frame) => frame.outcome === "positive" || frame.label.mark === "positive",
  declined: (frame) => frame.outcome === "not_assessable",
};

export class FrameGrid {
  /** In the order of the page. Each has its tile, id, label, size and the model's result, if any. */
  frames;
  /** The frame that was selected last. */
  current;
  selection = [];
  filter = "all";
  #element;
  #anchor;
  #onChange;

  /** `onChange()` follows each change of the selection, and `onOpen()` a click on the selected tile. */
  constructor(element, { onChange, onOpen }) {
    this.#element = element;
    this.#onChange = onChange;
    this.frames = [...element.querySelectorAll("[data-frame]")].map((tile) => ({
      tile,
      id: tile.dataset.frame,
      name: tile.dataset.name,
      label: JSON.parse(tile.dataset.label),
      width: Number(tile.dataset.width),
      height: Number(tile.dataset.height),
      regions: [],
      ...JSON.parse(tile.dataset.result),
    }));
    for (const frame of this.frames) {
      frame.tile.addEventListener("click", (event) => {
        if (event.ctrlKey || event.metaKey) this.#toggleFrame(frame);
        else if (!event.shiftKey && this.selection.length === 1 && frame === this.current) onOpen();
        else this.selectFrame(frame, event.shiftKey);
      });
    }
    new ResizeObserver(() => this.#fitTiles()).observe(element);
  }

  get visibleFrames() {
    return this.frames.filter((frame) => !frame.tile.parentElement.hidden);
  }

  countFrames(filter) {
    return this.frames.filter(FILTERS[filter]).length;
  }

  /** Shows only the frames that pass `filter`, so that no hidden frame stays selected. */
  setFilter(filter) {
    this.filter = filter;
    for (const frame of this.frames) frame.tile.parentElement.hidden = !FILTERS[filter](frame);
    for (const group of this.#element.querySelectorAll(".site-group")) group.hidden = !group.querySelector("li:not([hidden])");
    const { visibleFrames } = this;
    this.#element.querySelector("#no-frames").hidden = visibleFrames.length > 0;
    this.#fitTiles();
    this.selectFrame(visibleFrames.includes(this.current) ? this.current : visibleFrames[0]);
  }

  /** Selects `frame`, or with `isRange` all visible frames from the last one selected alone. */
  selectFrame(frame, isRange = false) {
    const { visibleFrames } = this;
    if (!isRange) this.#anchor = frame;
    const indices = [this.#anchor, frame].map((each) => visibleFrames.indexOf(each));
    this.#setSelection(frame, visibleFrames.slice(Math.min(...indices), Math.max(...indices) + 1));
  }

  /** Selects the frame `step` positions away, if there is one. */
  moveSelection(step, isRange = false) {
    const { visibleFrames } = this;
    const frame = visibleFrames[visibleFrames.indexOf(this.current) + step];
    if (frame) this.selectFrame(frame, isRange);
  }

  /** Selects the nearest frame in the row below (`step` 1) or above (-1). */
  moveSelectionByRow(step, isRange = false) {
    const origin = this.current?.tile.getBoundingClientRect();
    const costs = this.visibleFrames.map((frame) => {
      const { left, top } = frame.tile.getBoundingClientRect();
      const distance = (top - origin.top) * step;
      return distance > 1 ? distance * 1e4 + Math.abs(left - origin.left) : Infinity;
    });
    const minCost = Math.min(...costs);
    if (minCost < Infinity) this.selectFrame(this.visibleFrames[costs.indexOf(minCost)], isRange);
  }

  /** Selects the next (`step` 1) or previous (-1) positive frame, cyclically. Returns false if there is none. */
  selectPositiveFrame(step) {
    const ordered = step > 0 ? this.frames : this.frames.toReversed();
    const start = ordered.indexOf(this.current) + 1;
    const frame = [...ordered.slice(start), ...ordered.slice(0, start)].find(FILTERS.positive);
    if (frame?.tile.parentElement.hidden) this.setFilter("all");
    if (frame) this.selectFrame(frame);
    return Boolean(frame);
  }

  #toggleFrame(frame) {
    const selection = this.frames.filter((each) => this.selection.includes(each) !== (each === frame));
    if (!selection.length) return;
    this.#anchor = selection.includes(frame) ? frame : selection.at(-1);
    this.#setSelection(this.#anchor, selection);
  }

  #setSelection(current, selection) {
    [this.current, this.selection] = [current, selection];
    for (const frame of this.frames) {
      frame.tile.setAttribute("aria-pressed", selection.includes(frame));
      frame.tile.tabIndex = frame === current ? 0 : -1;
    }
    if (document.activeElement.matches(".tile")) current?.tile.focus();
    current?.tile.scrollIntoView({ block: "nearest" });
    this.#onChange();
  }

  /** Sets the largest size at which all tiles fit. If none does, the grid scrolls. */
  #fitTiles() {
    const element = this.#element;
    const trySize = (size) => {
      element.style.setProperty("--tile-size", `${size}px`);
      return element.scrollHeight <= element.clientHeight;
    };
    if (element.clientHeight && !TILE_SIZES.some(trySize)) trySize(72);
  }
}
