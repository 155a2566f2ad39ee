// The task panel: a task's definition, and the checks, diff and transcript of each attempt.

const DETAILS_OMITTED_TEXT = "This was left out to keep the file small. `swarm-ray ui` shows it.";
const MAX_TASK_MESSAGES = 5;
let latestRenderId = 0;

async function renderTaskPanel() {
  const renderId = ++latestRenderId;
  const task = !blueprint && tasks.get(ui.task);
  $("#task").hidden = !task;
  $("#side").hidden = Boolean(task);
  if (!task) return;
  const detail = await dataSource.task(task.name);
  const claim = detail?.claims[ui.epoch - 1] ?? detail?.claims.at(-1);
  const record = claim && ui.part !== "checks" ? await dataSource.attempt(task.name, claim.epoch) : null;
  if (renderId !== latestRenderId) return;
  $("#task-send").hidden = Boolean(embeddedRun) || !(run.live && detail?.reads_messages);
  renderChildren(
    $("#task-content"),
    createElement(
      "header",
      null,
      createElement("h2", null, task.name),
      createElement(
        `span.pill.${task.status}`,
        null,
        task.verified ? "verified" : task.status === "completed" ? "unverified" : task.status,
      ),
      createElement("span.gap"),
      createElement("button.icon", { "data-close": "", "aria-label": "Close" }, "✕"),
    ),
    createElement(
      "div.stack.scroll",
      { "data-key": task.name },
      detail
        ? [
            createTaskDetails(task, detail),
            createElement("div.stack", { id: "task-activity" }, createTaskActivity()),
            claim ? createClaimDetails(detail, claim, record) : createEmptyState("No attempt yet."),
          ]
        : createEmptyState(DETAILS_OMITTED_TEXT),
    ),
  );
}

/** Return the open task's live output, and the latest messages to and from it. */
const createTaskActivity = () => [
  run.activities.filter(({ task }) => task === ui.task).map((activity) => createActivityBlock(activity, 20)),
  feed.mail
    .filter(({ by, to }) => by === ui.task || to === ui.task)
    .slice(-MAX_TASK_MESSAGES)
    .map(({ by, to, text }) =>
      createElement("p.callout.prose.running", null, createElement("b", null, `${by} to ${to} `), text),
    ),
];

/** Return a bar for each iteration's metric. Index 0 of `points` is the baseline. */
function createObjectiveChart(objective) {
  const values = objective?.points.map(({ value }) => value).filter((value) => value !== null);
  if (!values?.length) return null;
  const [low, high] = [Math.min(0, ...values), Math.max(0, ...values)];
  return createElement(
    "div.chart",
    null,
    objective.points.map(({ value, text }, index) => [
      createElement("span.soft", null, index ? `Iteration ${index}` : "Baseline"),
      createElement(
        `div.meter.${index === objective.best ? "completed" : "pending"}`,
        null,
        value !== null && createElement("i", { style: `width: ${(100 * (value - low)) / (high - low || 1)}%` }),
      ),
      createElement("span", null, joinWithDots(text || "no metric", index === objective.best && "best")),
    ]),
  );
}

function createCandidateTable({ candidates, claims }) {
  if (!candidates.length) return null;
  const columns = {
    Candidate: ({ number }) =>
      createToggleButton("epoch", claims.findLast(({ candidate }) => candidate === number).epoch, `#${number}`),
    Model: ({ model }) => model,
    Outcome: ({ status, breaks_suite }) => joinWithDots(status, breaks_suite && "breaks the suite"),
    Metric: ({ metric }) => metric,
    "Tests failed": ({ failed_test_count }) => failed_test_count,
    Lines: ({ changed_line_count }) => changed_line_count,
    Cost: ({ usd, total_tokens }) => (usd ? formatDollars(usd) : `${formatCompactNumber(total_tokens)} tokens`),
  };
  const usedColumns = Object.entries(columns).filter(([, getCell]) => candidates.some((row) => getCell(row) !== null));
  return createTable(
    usedColumns.map(([title]) => title),
    candidates.map((candidate) => usedColumns.map(([, getCell]) => getCell(candidate))),
  );
}

function createTaskDetails(task, detail) {
  const facts = [
    [
      "Blocked by",
      task.after.slice(0, 30).map(createTaskLink),
      task.after.length > 30 && `and ${formatInteger(task.after.length - 30)} more`,
    ],
    [
      "Work",
      task.claims.length > 0 &&
        joinWithDots(
          formatTaskCaption(task),
          task.tokens && `${formatInteger(task.tokens)} tokens`,
          task.cached && `${formatInteger(task.cached)} cached`,
          task.usd && formatDollars(task.usd),
          criticalPathIndexes.has(task.name) && "on the critical path",
        ),
    ],
    ["Evidence", detail.evidence],
    ...createCodeFacts(detail.facts),
  ];
  return [
    detail.description && createElement("p.prose", null, detail.description),
    createFactList(facts),
    createObjectiveChart(detail.objective),
    createCandidateTable(detail),
    detail.error &&
      detail.error !== detail.claims.at(-1)?.error &&
      createElement(`p.callout.prose.${task.status}`, null, detail.error),
    detail.diagnoses.map((text) =>
      createElement("p.callout.prose.paused", null, createElement("b", null, "Diagnosis "), text),
    ),
  ];
}

function createClaimDetails(detail, claim, record) {
  const getTitle = ({ kind, candidate, attempt }) =>
    ({ baseline: "Baseline", selection: "Selection", candidate: `Candidate ${candidate}` })[kind] ??
    `Attempt ${attempt}`;
  const label = (otherClaim) => `${getTitle(otherClaim)}${otherClaim.outcome ? `: ${otherClaim.outcome}` : ""}`;
  const createClaimButton = (otherClaim) => {
    const element = createToggleButton(
      "epoch",
      otherClaim.epoch,
      createElement(`span.key.${otherClaim.outcome ?? "running"}`, null, label(otherClaim)),
    );
    element.setAttribute("aria-pressed", otherClaim === claim);
    return element;
  };
  const sections = {
    checks: () => createCheckList(claim),
    diff: () =>
      record
        ? createDiffView(record.diff, claim.outcome ? "It changed nothing." : "The diff comes when the attempt ends.")
        : createEmptyState(DETAILS_OMITTED_TEXT),
    transcript: () => {
      if (!record) return createEmptyState(DETAILS_OMITTED_TEXT);
      if (record.transcript_epoch === claim.epoch) return createTranscriptView(record.transcript);
      return createElement(
        "p.empty",
        null,
        "A later attempt continued this conversation. ",
        createToggleButton("epoch", record.transcript_epoch, "Show the transcript"),
      );
    },
  };
  return [
    createElement("div.segments", null, detail.claims.map(createClaimButton)),
    claim.summary && createElement("p.prose", null, claim.summary),
    claim.error && createElement(`p.callout.prose.${claim.outcome}`, null, claim.error),
    createElement(
      "div.tabs",
      null,
      createToggleButton("part", "checks", "Checks"),
      createToggleButton("part", "diff", "Diff"),
      createToggleButton("part", "transcript", "Transcript"),
    ),
    createElement("div.stack", { "data-key": `${claim.epoch} ${ui.part}` }, sections[ui.part]()),
  ];
}

function createCheckList({ checks, outcome, metrics }) {
  if (!checks.length) return createEmptyState(outcome ? "No check ran." : "The checks run when the work is done.");
  const createVerdict = (code) =>
    code ? createElement("b.failed", null, `exit ${code}`) : createElement("b.passed", null, "passed");
  return [
    metrics.length > 0 && createElement("code", null, joinWithDots(...metrics)),
    checks.map(({ command, exit_code, seconds, output }) =>
      createCollapsible(
        true,
        [
          createElement("code", null, command),
          createElement("span", null, formatDuration(seconds)),
          createVerdict(exit_code),
        ],
        output && createElement("pre", null, output),
      ),
    ),
  ];
}

function createTranscriptView(messages) {
  if (!messages.length) return createEmptyState("No model was called.");
  return messages.map(({ kind, title, subject, text }) =>
    kind === "reply"
      ? createElement("p.prose", null, text)
      : createCollapsible(
          kind === "result" && text.length < 1200 && text.trim() !== subject,
          [createElement(kind === "call" ? "b.critical" : "b", null, title), createElement("code", null, subject)],
          createElement("pre", null, text),
        ),
  );
}
