// The entry point: connects server updates and DOM events to the views.

const graph = new Graph($("#graph"));
const timeline = new Timeline($("#timeline"));
const DISCONNECTION_TEXT = {
  stopped:
    "`swarm-ray ui` has stopped, so this page is out of date. Start it again, and open the address that it prints.",
  restarted:
    "`swarm-ray ui` has restarted with a new token, so this page is out of date. Open the address that it printed.",
  interrupted: "Disconnected. Trying again…",
};
let socket, clockTimer, toastTimer;
let savedViewState = takeSavedViewState();

function showToast(text) {
  renderChildren($("#toast"), text);
  $("#toast").hidden = false;
  ($("dialog[open]") ?? document.body).append($("#toast")); // A modal dialog covers everything outside it.
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => ($("#toast").hidden = true), 12000);
}

async function renderPage() {
  clearTimeout(clockTimer);
  if (!run) return;
  renderSummary();
  if (document.hidden) return;
  (renderBanner(), renderDelivery(), renderBlueprint());
  (renderBudget(), renderMergeQueue(), renderActivities(), renderFeed());
  (graph.redraw(), timeline.redraw());
  if (isClockRunning()) clockTimer = setTimeout(updateClock, 1000);
  await renderMainView();
}

function updateClock() {
  renderSummary();
  renderActivities();
  if ($("#filters .running")) {
    timeline.redraw();
    if (graph.camera.scale >= MIN_SCALE_FOR_CAPTIONS) graph.redraw();
  }
  if (isClockRunning()) clockTimer = setTimeout(updateClock, 1000);
}

function selectTask(name, reveal = false) {
  if (name !== ui.task) $("#task-send").reset();
  Object.assign(ui, { task: name, epoch: "" });
  if (reveal) graph.revealTask(name);
  (renderPage(), renderTaskPanel());
  $("#proposed [aria-current]")?.scrollIntoView({ block: "nearest" });
}

async function handleUpdate(update) {
  $("#nothing").hidden = Boolean(update.run);
  $("#run").hidden = $("#runs").hidden = !update.run;
  $("#show-latest").hidden = !(update.error && query.has("run"));
  renderChildren(
    $("#nothing-text"),
    update.error ?? "No run here yet. Start one with `swarm-ray run`, and it appears here.",
  );
  if (run && !update.error && !update.runs?.includes(run.id))
    showToast(`Run ${run.id} has been removed, as by \`swarm-ray clean\`.`);
  if (!update.run) {
    run = null;
    $("#cancel").hidden = true;
    return (clearTimeout(clockTimer), renderChildren($("#phases")));
  }
  const saved = savedViewState?.runId === update.run.id && savedViewState;
  savedViewState = null;
  if (update.run.id !== run?.id) {
    loadedFiles.clear();
    for (const dialog of document.querySelectorAll("dialog")) dialog.close();
    Object.assign(ui, { task: null, topic: update.feed.mail.length ? "mail" : "activity" });
    (graph.fitToContent(), timeline.fitToContent());
    for (const form of document.forms) form.reset();
  }
  if (saved) restoreSelection(saved);
  if (update.reset) invalidateResultView(); // A result that was asked for while disconnected never came.
  if (applyUpdate(update)) graph.updateLayout();
  timeline.invalidateLanes();
  renderChildren(
    $("#runs"),
    update.runs.toReversed().map((id) => createElement("option", { value: id }, id)),
  );
  $("#runs").value = run.id;
  $("#group-link").hidden = !groupId;
  const hasTaskChanged = update.reset || !tasks.has(ui.task) || update.tasks.some(({ name }) => name === ui.task);
  await Promise.all([renderPage(), hasTaskChanged && renderTaskPanel()]);
  if (saved) restoreScrollOffsets(saved);
}

/** Open the update socket. If the URL names no run, the server follows the latest one. */
function connectSocket() {
  const currentSocket = (socket = new WebSocket(
    `ws://${location.host}${buildUrl("updates", { run: query.get("run") ?? "" })}`,
  ));
  let isRunMissing = false;
  currentSocket.onmessage = ({ data }) => {
    const update = JSON.parse(data);
    isRunMissing = Boolean(update.error && query.has("run"));
    $("#offline").hidden = true;
    handleUpdate(update);
  };
  currentSocket.onclose = async () => {
    if (currentSocket !== socket || isRunMissing) return;
    // A WebSocket does not expose the status of a refused handshake.
    const response = await fetch(buildUrl("", {}), { method: "HEAD" }).catch(() => null);
    if (currentSocket !== socket) return;
    const cause = !response ? "stopped" : response.status === 403 ? "restarted" : "interrupted";
    renderChildren($("#offline"), DISCONNECTION_TEXT[cause]);
    $("#offline").hidden = false;
    if (cause !== "restarted") setTimeout(() => currentSocket === socket && connectSocket(), 2000);
  };
}

/** Show the run `runId`, or follow the latest run if it is null. */
function switchRun(runId) {
  if (runId) query.set("run", runId);
  else query.delete("run");
  history.replaceState(null, "", `?${query}`);
  if (groupId && !runId) location.reload();
  else (socket.close(), connectSocket());
}

function bindFormSubmit(form, action) {
  form.onsubmit = async (event) => {
    event.preventDefault();
    const button = form.querySelector("button:not([type=button])");
    if (button.disabled) return;
    button.disabled = true;
    $("#toast").hidden = true;
    try {
      await action(Object.fromEntries(new FormData(form)));
      if (form.elements.text) form.elements.text.value = "";
      else form.reset();
    } finally {
      button.disabled = false;
    }
  };
}

function setTheme(theme) {
  if (theme) document.documentElement.dataset.theme = theme;
  loadThemeColours();
  (graph.redraw(), timeline.redraw());
}

bindFormSubmit($("#answer"), ({ text }) => postCommand("answer", { key: run.question.key, text }));
bindFormSubmit($("#resume"), ({ tokens, usd }) =>
  postCommand("resume", { tokens: tokens && +tokens, usd: usd && +usd }),
);
bindFormSubmit($("#send"), (message) => postCommand("send", message).then(() => ((ui.topic = "mail"), renderPage())));
bindFormSubmit($("#task-send"), ({ text }) => postCommand("send", { to: ui.task, text }));
bindDeliveryControls();
$("#verdict").onclick = async ({ target, currentTarget }) => {
  if (!target.value) return;
  if (target.value === "yes" && $("#answer textarea").value.trim())
    return showToast("Your amendment has not been sent. Press Amend, or delete it.");
  currentTarget.disabled = true;
  await postCommand("answer", { key: run.question.key, text: target.value }).finally(
    () => (currentTarget.disabled = false),
  );
};
$("#answer textarea").onkeydown = (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing)
    (event.preventDefault(), $("#answer").requestSubmit());
};
$("#cancel").onclick = () => {
  const { id } = run;
  $("#confirm .danger").onclick = () => sendRequest("cancel", { run: id }, { method: "POST" });
  $("#confirm").showModal();
};
$("#toast").onclick = () => ($("#toast").hidden = true);
$("#runs").onchange = ({ target }) => switchRun(target.selectedIndex || groupId ? target.value : null);
$("#group-link").onclick = $("#show-latest").onclick = () => switchRun(null);
$("#search").oninput = ({ target }) => ((ui.search = target.value.trim().toLowerCase()), renderPage());
$("#search").onkeydown = ({ key }) => {
  if (key !== "Enter") return;
  const matchingNames = [...tasks.values()].filter(matchesFilter).map(({ name }) => name);
  if (matchingNames.length)
    selectTask(matchingNames[(matchingNames.indexOf(ui.task) + 1) % matchingNames.length], true);
};

const darkModeQuery = matchMedia("(prefers-color-scheme: dark)");
darkModeQuery.onchange = () => setTheme();
$("#theme").onclick = () =>
  setTheme(
    (document.documentElement.dataset.theme ?? (darkModeQuery.matches ? "dark" : "light")) === "dark"
      ? "light"
      : "dark",
  );

function closeTask() {
  const hadFocus = $("#task").contains(document.activeElement);
  selectTask(null);
  if (hadFocus) (ui.view === "graph" ? graph.canvas : $("#search")).focus();
}

addEventListener("click", ({ target }) => {
  const { field, value, task, status, zoom, close, file, changePath } = target.closest("button")?.dataset ?? {};
  if (task) (selectTask(task, true), $("#task").focus());
  else if (file) loadWholeFile(file);
  else if (changePath) openChangeRequest(changePath);
  else if (zoom) graph.zoomAtCentre(+zoom);
  else if (close !== undefined) closeTask();
  else if (status) (ui.statuses.delete(status) || ui.statuses.add(status), renderPage());
  else if (field) ((ui[field] = value), renderPage(), renderTaskPanel());
});
addEventListener("keydown", (event) => {
  if ($("dialog[open]")) return;
  if (event.key === "Escape" && ui.task !== null) closeTask();
  if (event.key === "/" && !event.target.matches("input, textarea")) (event.preventDefault(), $("#search").focus());
});
addEventListener("unhandledrejection", (event) => {
  showToast(event.reason.message);
  if (event.reason instanceof RequestError) event.preventDefault();
});
document.addEventListener("visibilitychange", renderPage);

setTheme(savedViewState?.theme);
$("#runs").disabled = Boolean(embeddedRun);
if (embeddedRun) handleUpdate(embeddedRun.update);
else connectSocket();
