// Keeps the selection, filters, camera, scroll offsets, open blocks and unsent text of a tab across a reload.

const VIEW_STATE_KEY = "swarm-ray view";
const SCROLL_SELECTORS = ["#sheet", "#proposed", "#terms", "#feed", "#task-content > .scroll"];
const INPUT_SELECTORS = ["#search", "#answer textarea", "#changes textarea", "#send [name=text]", "#task-send input"];
const listResultBlocks = () => [...document.querySelectorAll("#sheet details")];

function saveViewState() {
  if (!run) return;
  sessionStorage[VIEW_STATE_KEY] = JSON.stringify({
    runId: run.id,
    ui: { ...ui, statuses: [...ui.statuses] },
    theme: document.documentElement.dataset.theme,
    camera: graph.userCamera,
    openBlocks: listResultBlocks().map((block) => block.open),
    scrollOffsets: SCROLL_SELECTORS.map((selector) => $(selector)?.scrollTop ?? 0),
    inputValues: INPUT_SELECTORS.map((selector) => $(selector).value),
  });
}

/** Return and remove the saved state. Return null if there is none, or if the browser blocks storage. */
function takeSavedViewState() {
  try {
    const text = sessionStorage.getItem(VIEW_STATE_KEY);
    sessionStorage.removeItem(VIEW_STATE_KEY);
    addEventListener("pagehide", saveViewState);
    return JSON.parse(text);
  } catch {
    return null;
  }
}

function restoreSelection(saved) {
  Object.assign(ui, saved.ui, { statuses: new Set(saved.ui.statuses) });
  graph.userCamera = saved.camera;
  INPUT_SELECTORS.forEach((selector, index) => ($(selector).value = saved.inputValues[index]));
}

/** Call this after the panels have their content. */
function restoreScrollOffsets(saved) {
  listResultBlocks().forEach((block, index) => (block.open = saved.openBlocks[index] ?? block.open));
  SCROLL_SELECTORS.forEach((selector, index) => $(selector)?.scrollTo(0, saved.scrollOffsets[index]));
}
