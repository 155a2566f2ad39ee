// The client state of a run, and its data source: the server, or JSON embedded in an exported page.

const STATUSES = ["completed", "running", "failed", "skipped", "pending"];
const MAX_FEED_ITEMS_PER_TOPIC = 300;
const embeddedRun = $("#stored") && JSON.parse($("#stored").textContent);
const query = new URLSearchParams(location.search);

let run = null;
let blueprint = null;
let groupId = null;
let criticalPathIndexes = new Map();
const tasks = new Map();
const feed = { mail: [], notes: [], notices: [], activity: [] };
const ui = {
  view: "graph",
  topic: "mail",
  task: null,
  epoch: "",
  part: "checks",
  search: "",
  statuses: new Set(),
  rows: "200",
};

/** Apply `update` to the client state, and return whether tasks or edges changed. */
function applyUpdate(update) {
  if (update.reset) {
    tasks.clear();
    blueprint = update.blueprint;
    for (const { name, after, who } of blueprint?.tasks ?? [])
      tasks.set(name, { name, after, who, status: "pending", claims: [] });
  }
  [run, groupId] = [update.run, update.group];
  let hasStructureChanged = update.reset || update.removed.length > 0;
  for (const name of update.removed) tasks.delete(name);
  for (const task of update.tasks) {
    hasStructureChanged ||= JSON.stringify(tasks.get(task.name)?.after) !== JSON.stringify(task.after);
    tasks.set(task.name, task);
  }
  for (const topic in feed) {
    feed[topic] = [...(update.reset ? [] : feed[topic]), ...update.feed[topic]].slice(-MAX_FEED_ITEMS_PER_TOPIC);
  }
  criticalPathIndexes = new Map(run.critical.map((name, index) => [name, index]));
  return hasStructureChanged;
}

const isClockRunning = () => Boolean(run?.live && !embeddedRun && $("#offline").hidden);

/** Return the current time in seconds since the run started, the unit of all times on the page. */
const getElapsedSeconds = () => run.seconds + (isClockRunning() ? Math.max(0, Date.now() / 1000 - run.updated) : 0);

const getTaskSeconds = (task) =>
  task.claims.reduce((sum, claim) => sum + (claim.end ?? getElapsedSeconds()) - claim.start, 0);
const hasActiveFilter = () => Boolean(ui.search || ui.statuses.size);

function matchesFilter(task) {
  if (ui.statuses.size && !ui.statuses.has(task.status)) return false;
  return !ui.search || `${task.name}\n${task.who}`.toLowerCase().includes(ui.search);
}

function formatTaskCaption(task) {
  if (blueprint) return task.who || "proposed";
  if (!task.claims.length) return joinWithDots(task.who, task.status);
  if (task.is_merging) return "in the merge queue";
  return joinWithDots(task.who, formatDuration(getTaskSeconds(task)), task.attempts > 1 && `try ${task.attempts}`);
}

const buildUrl = (path, values) => `/${path}?${new URLSearchParams({ ...values, token: query.get("token") })}`;

/** A request that was rejected or got no response. It is shown to the user, and is not a bug in the page. */
class RequestError extends Error {}

async function sendRequest(path, values, options) {
  const [ok, text] = await fetch(buildUrl(path, { run: run.id, ...values }), options)
    .then(async (response) => [response.ok, await response.text()])
    .catch(() => [false, "The server does not answer. Is `swarm-ray ui` still running?"]);
  if (!ok) throw new RequestError(text);
  return JSON.parse(text);
}

const postCommand = (action, body) => sendRequest(action, {}, { method: "POST", body: JSON.stringify(body) });

const dataSource = embeddedRun
  ? {
      task: async (name) => embeddedRun.details.find((detail) => detail.name === name),
      attempt: async (name, epoch) =>
        embeddedRun.attempts.find((attempt) => attempt.name === name && attempt.epoch === epoch),
      result: async () => embeddedRun.result,
    }
  : {
      task: (name) => sendRequest("task", { name }),
      attempt: (name, epoch) => sendRequest("attempt", { name, epoch }),
      result: () => sendRequest("result"),
    };
