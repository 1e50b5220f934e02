// The frame viewer of the console's study page and of the MONAI Label review page.
//
// A region is {x, y, size, probability}, and a region label {x, y, size, positive}, in pixels of the
// original frame. The module binds no keys and sends no requests other than for the image.

const MAX_ZOOM = 8;
const DRAG_THRESHOLD_PIXELS = 4;

const isSameBoundingBox = (a, b) => a.x === b.x && a.y === b.y && a.size === b.size;
const findRegionLabel = (labels, region) => labels.find((label) => isSameBoundingBox(label, region));
const getCentre = ({ x, y, size }) => [x + size / 2, y + size / 2];
const clamp = (value, min, max) => Math.min(max, Math.max(min, value));

function createSvgElement(name, attributes = {}) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", name);
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  return element;
}

/** Returns `labels` with the next label of `region`: the opposite of its prediction, the prediction, none. */
export function cycleRegionLabel(labels, { x, y, size, probability }) {
  const label = findRegionLabel(labels, { x, y, size });
  const isPredictedPositive = probability > 0.5;
  const otherLabels = labels.filter((other) => other !== label);
  if (label?.positive === isPredictedPositive) return otherLabels;
  return [...otherLabels, { x, y, size, positive: label ? isPredictedPositive : !isPredictedPositive }];
}

/** Returns `regions`, with a probability of 0 or 1 for each one that has a label. */
function applyRegionLabels(regions, labels) {
  return regions.map((region) => {
    const label = findRegionLabel(labels, region);
    return label ? { ...region, probability: Number(label.positive), isLabelled: true } : region;
  });
}

/** Returns SVG path data that outlines where the mean probability of the covering regions exceeds 0.5. */
function buildContourPath(regions) {
  const listEdges = (axis) =>
    [...new Set(regions.flatMap((region) => [region[axis], region[axis] + region.size]))].sort((a, b) => a - b);
  const [xEdges, yEdges] = [listEdges("x"), listEdges("y")];
  const isCellPositive = yEdges.map((y) => {
    const rowRegions = regions.filter((region) => region.y <= y && y < region.y + region.size);
    return xEdges.map((x) => {
      const covering = rowRegions.filter((region) => region.x <= x && x < region.x + region.size);
      return covering.reduce((sum, region) => sum + region.probability - 0.5, 0) > 0;
    });
  });
  let path = "";
  for (const [row, y] of yEdges.entries()) {
    for (const [column, x] of xEdges.entries()) {
      const isPositive = isCellPositive[row][column];
      if (isPositive !== Boolean(isCellPositive[row - 1]?.[column])) path += `M${x} ${y}H${xEdges[column + 1]}`;
      if (isPositive !== Boolean(isCellPositive[row][column - 1])) path += `M${x} ${y}V${yEdges[row + 1]}`;
    }
  }
  return path;
}

/** Replaces the content of `svg` with the heat map and contours of a frame of `width` by `height` pixels. */
export function drawOverlay(svg, { width, height, regions = [], regionLabels = [] }) {
  const labelledRegions = applyRegionLabels(regions, regionLabels);
  const heatMap = createSvgElement("g", { class: "heat-map" });
  for (const { x, y, size, probability } of labelledRegions) {
    const [colour, opacity] = [probability > 0.5 ? "hot" : "cool", Math.abs(2 * probability - 1)];
    heatMap.append(createSvgElement("rect", { x, y, width: size, height: size, class: colour, opacity }));
  }
  svg.setAttribute("viewBox", `0 0 ${width} ${height}`);
  svg.replaceChildren(heatMap, createSvgElement("path", { class: "contour", d: buildContourPath(labelledRegions) }));
}

/** Shows `element` in full screen, or leaves full screen. */
export function toggleFullScreen(element) {
  return document.fullscreenElement ? document.exitFullscreen() : element.requestFullscreen();
}

/** One frame with its overlays, zoom and pan. No overlay is visible until `setOverlay` shows it. */
export class FrameViewer {
  #element;
  #overlayRoot;
  #onRegionLabelsChange;
  #viewport = Object.assign(document.createElement("div"), { className: "viewport" });
  #image = new Image();
  #svg = createSvgElement("svg");
  #frame = null;
  #selectedIndex = -1;
  #zoom = 1;
  #offset = [0, 0]; // as fractions of the element's size, so that it survives a resize
  #hasDragged = false;

  /**
   * `element` is an empty .image-box. Overlay classes are set on `overlayRoot`, which may also contain
   * thumbnails. `onRegionLabelsChange(labels)` requests a change; the caller applies it with `setRegionLabels`.
   */
  constructor(element, { overlayRoot = element, onRegionLabelsChange = () => {} } = {}) {
    this.#element = element;
    this.#overlayRoot = overlayRoot;
    this.#onRegionLabelsChange = onRegionLabelsChange;
    this.#viewport.append(this.#image, this.#svg);
    element.prepend(this.#viewport);
    this.#bindPointerEvents();
    this.clearFrame();
  }

  get zoom() {
    return this.#zoom;
  }

  /** Hides the frame, and cancels a pending `showFrame`. */
  clearFrame() {
    this.#frame = null;
    this.#selectedIndex = -1;
    this.#element.classList.add("loading");
    this.setZoom(1);
  }

  /**
   * Loads and shows a frame. `width` and `height` are the original's, and default to the image's.
   * Resolves to true once it is shown, or to false if another call has replaced it. Rejects if it cannot be loaded.
   */
  async showFrame({ url, description, width, height, regions = [], regionLabels = [] }) {
    this.clearFrame(); // or the previous frame would appear under this frame's name
    const frame = (this.#frame = { width, height, regions, regionLabels });
    const image = Object.assign(new Image(), { src: url, alt: description, draggable: false });
    try {
      await image.decode();
    } catch (error) {
      if (frame === this.#frame) throw error;
    }
    if (frame !== this.#frame) return false;
    frame.width ??= image.naturalWidth;
    frame.height ??= image.naturalHeight;
    this.#image.replaceWith(image);
    this.#image = image;
    this.#drawOverlays();
    this.#element.classList.remove("loading");
    return true;
  }

  setRegions(regions) {
    if (this.#frame) this.#frame.regions = regions;
    this.#drawOverlays();
  }

  setRegionLabels(labels) {
    if (this.#frame) this.#frame.regionLabels = labels;
    this.#drawOverlays();
  }

  /** Shows or hides the overlay `name`: "heat", "contours" or "regions". */
  setOverlay(name, isVisible) {
    this.#overlayRoot.classList.toggle(name, isVisible);
  }

  isOverlayVisible(name) {
    return this.#overlayRoot.classList.contains(name);
  }

  /** Toggles the overlay `name` with `button`, and keeps its state in sessionStorage. */
  bindOverlayButton(name, button, isVisibleByDefault = false) {
    const setVisible = (isVisible) => {
      this.setOverlay(name, isVisible);
      button.setAttribute("aria-pressed", isVisible);
      sessionStorage.setItem(name, isVisible);
    };
    setVisible(JSON.parse(sessionStorage.getItem(name)) ?? isVisibleByDefault);
    button.addEventListener("click", () => setVisible(!this.isOverlayVisible(name)));
  }

  /** Sets the magnification, from 1 to MAX_ZOOM. `anchor` stays fixed, and is in fractions of the element. */
  setZoom(zoom, anchor = [0.5, 0.5]) {
    const previousZoom = this.#zoom;
    this.#zoom = clamp(zoom, 1, MAX_ZOOM);
    const ratio = this.#zoom / previousZoom;
    this.#setOffset(this.#offset.map((offset, axis) => anchor[axis] - (anchor[axis] - offset) * ratio));
  }

  /** Steps through the magnifications 1, 2 and 4. */
  cycleZoom() {
    this.setZoom([2, 4].find((zoom) => zoom > this.#zoom) ?? 1);
  }

  /** Moves the visible area by fractions of the element's width and height. */
  panBy(deltaX, deltaY) {
    this.#setOffset([this.#offset[0] - deltaX, this.#offset[1] - deltaY]);
  }

  /** Selects the nearest region in the direction of a unit vector, or the first if none is selected. */
  moveRegionSelection(directionX, directionY) {
    const regions = this.#frame?.regions ?? [];
    const selected = regions[this.#selectedIndex];
    const costs = regions.map((region, index) => {
      if (!selected) return index;
      const [deltaX, deltaY] = getCentre(region).map((value, axis) => value - getCentre(selected)[axis]);
      const along = deltaX * directionX + deltaY * directionY;
      const across = Math.abs(deltaX * directionY - deltaY * directionX);
      return along > 0 ? along + 3 * across : Infinity;
    });
    const minCost = Math.min(...costs);
    if (minCost < Infinity) this.#selectedIndex = costs.indexOf(minCost);
    this.#drawOverlays();
  }

  /** Requests the next label of the selected region. If none is selected, selects the first. */
  cycleSelectedRegionLabel() {
    const region = this.#frame?.regions[this.#selectedIndex];
    if (region) this.#onRegionLabelsChange(cycleRegionLabel(this.#frame.regionLabels, region));
    else this.moveRegionSelection(1, 0);
  }

  #setOffset(offset) {
    this.#offset = offset.map((value) => clamp(value, 1 - this.#zoom, 0));
    const [x, y] = this.#offset;
    this.#viewport.style.transform = `translate(${100 * x}%, ${100 * y}%) scale(${this.#zoom})`;
    this.#viewport.style.setProperty("--zoom", this.#zoom);
    this.#element.classList.toggle("zoomed", this.#zoom > 1);
  }

  #drawOverlays() {
    const frame = this.#frame;
    if (!frame?.width) return;
    drawOverlay(this.#svg, frame);
    for (const [index, region] of applyRegionLabels(frame.regions, frame.regionLabels).entries()) {
      const { x, y, size, probability, isLabelled } = region;
      const [cx, cy] = getCentre(region); // regions overlap, so each is clicked at its centre
      const handle = createSvgElement("g", { class: `region ${probability > 0.5 ? "hot" : "cool"}` });
      handle.classList.toggle("labelled", Boolean(isLabelled));
      handle.classList.toggle("selected", index === this.#selectedIndex);
      handle.append(
        createSvgElement("rect", { x, y, width: size, height: size }),
        createSvgElement("circle", { cx, cy, r: size / 7 }),
      );
      handle.addEventListener("click", () => {
        if (this.#hasDragged) return;
        this.#selectedIndex = index;
        this.cycleSelectedRegionLabel();
      });
      this.#svg.append(handle);
    }
  }

  #bindPointerEvents() {
    const element = this.#element;
    let dragStart = null;
    const zoomWithWheel = (event) => {
      event.preventDefault();
      const { left, top, width, height } = element.getBoundingClientRect();
      const anchor = [(event.clientX - left) / width, (event.clientY - top) / height];
      this.setZoom(this.#zoom * 2 ** (-event.deltaY / 400), anchor);
    };
    element.addEventListener("wheel", zoomWithWheel, { passive: false });
    element.addEventListener("pointerdown", (event) => {
      dragStart = { x: event.clientX, y: event.clientY, offset: this.#offset };
      this.#hasDragged = false;
    });
    element.addEventListener("pointermove", (event) => {
      if (!event.buttons) dragStart = null;
      if (!dragStart || this.#zoom === 1) return;
      const [deltaX, deltaY] = [event.clientX - dragStart.x, event.clientY - dragStart.y];
      this.#hasDragged ||= Math.hypot(deltaX, deltaY) > DRAG_THRESHOLD_PIXELS;
      const [x, y] = dragStart.offset;
      this.#setOffset([x + deltaX / element.clientWidth, y + deltaY / element.clientHeight]);
    });
  }
}
