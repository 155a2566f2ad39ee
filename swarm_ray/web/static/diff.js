// The diff view: a block for each file, with line numbers and the evidence for its change.

const MAX_EXPANDED_FILES = 20;
const MAX_EXPANDED_LINES = 400;
const LINE_CLASSES = { "+": ".added", "-": ".removed", "@": ".hunk", "\\": ".hunk" };
const EVIDENCE_LABELS = {
  tested: ["passed", "tested", "A check failed before the work and passes now"],
  self_tested: ["running", "self-tested", "Only its own tests failed before the work and pass now"],
  regression: ["pending", "no regression", "Its checks pass without the work too"],
};
/** The truncated files that the user has loaded in full, by `getFileKey`. */
const loadedFiles = new Map();
const getFileKey = (diff, index) => `${new URLSearchParams({ old: diff.old, new: diff.new, index })}`;

function createEvidenceLabel(task) {
  if (task?.status !== "completed") return null;
  const [tone, text, title] = task.verified
    ? (EVIDENCE_LABELS[task.evidence] ?? ["pending", "checked", "Its checks have no result from before the work"])
    : ["paused", "unverified", "No check verifies it"];
  return createElement(`span.label.${tone}`, { title }, text);
}

function createDiffView(diff, emptyText) {
  if (!diff?.files.length) return createEmptyState(emptyText);
  return diff.files.map((file, index) => {
    const key = getFileKey(diff, index);
    const heading = [
      createElement("code", null, file.path),
      file.note && createElement("span", null, file.note),
      createElement("b.passed", null, `+${formatInteger(file.added)}`),
      createElement("b.failed", null, `−${formatInteger(file.removed)}`),
    ];
    const body = [createFileEvidence(file), createFileLines({ ...file, ...loadedFiles.get(key) }, key)];
    const isExpanded = index < MAX_EXPANDED_FILES && file.added + file.removed <= MAX_EXPANDED_LINES;
    const block = createCollapsible(isExpanded, heading, body);
    block.dataset.key = file.path;
    return block;
  });
}

function createFileEvidence({ path, tasks: taskNames, unnoticed_lines = [], unmeasured_lines = [] }) {
  if (!taskNames) return null;
  const createLineCount = (tone, { length }, text) =>
    length > 0 && createElement(`span.label.${tone}`, null, `${formatCount(length, "line")} ${text}`);
  return createElement(
    "div.file-evidence",
    null,
    taskNames.slice(0, 10).map((name) => [createTaskLink(name), createEvidenceLabel(tasks.get(name))]),
    !taskNames.length && createElement("span.soft", null, "No task of this run changed it."),
    taskNames.length > 10 && `and ${formatInteger(taskNames.length - 10)} more`,
    createLineCount("paused", unnoticed_lines, "that no check notices"),
    createLineCount("pending", unmeasured_lines, "not measured"),
    createElement("span.gap"),
    canRequestChanges() && createElement("button.link.soft", { "data-change-path": path }, "Ask for a change here"),
  );
}

function createFileLines({ text, omitted_line_count, unnoticed_lines }, key) {
  const unnoticedNumbers = new Set(unnoticed_lines);
  let nextNumber = 0;
  const createLine = (line) => {
    if (line[0] === "@") nextNumber = Number(line.match(/\+(\d+)/)?.[1]);
    const number = "+ ".includes(line[0]) ? nextNumber++ : null;
    const isUnnoticed = unnoticedNumbers.has(number);
    return createElement(
      `span${LINE_CLASSES[line[0]] ?? ""}${isUnnoticed ? ".unnoticed" : ""}`,
      { "data-number": number, title: isUnnoticed ? "No check fails when this line is changed" : null },
      line,
    );
  };
  const omittedText = formatCount(omitted_line_count, "more line");
  return [
    text && createElement("pre.lines", null, text.replace(/\n$/, "").split("\n").map(createLine)),
    omitted_line_count > 0 &&
      createElement(
        "p.omitted.soft",
        null,
        embeddedRun || loadedFiles.has(key)
          ? `${omittedText}: \`swarm-ray diff\` shows them.`
          : createElement("button", { "data-file": key }, `Show ${omittedText}`),
      ),
  ];
}

async function loadWholeFile(key) {
  loadedFiles.set(key, await sendRequest("diff", Object.fromEntries(new URLSearchParams(key))));
  invalidateResultView();
  (renderPage(), renderTaskPanel());
}
