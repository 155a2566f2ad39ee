// The result view: the summary, the evidence, the final gate, the review, and the diff of each file.

function invalidateResultView() {
  delete $("#sheet").dataset.cacheKey;
}

function createResultView(result) {
  const { summary, evidence, warnings, survivors, score, issues, continued_branch, diff } = result;
  const sumCounts = (field) => formatInteger(diff.files.reduce((sum, file) => sum + file[field], 0));
  const totals = ` ${formatCount(diff.files.length, "file")}, +${sumCounts("added")} −${sumCounts("removed")}`;
  return createElement(
    "div.stack",
    null,
    summary && [createElement("h3", null, "Summary"), createElement("p.prose", null, summary)],
    evidence.length + warnings.length > 0 && createElement("h3", null, "Evidence"),
    evidence.map((text) => createElement("p.prose", null, text.replace(/^Evidence: /, "Tasks: "))),
    warnings.map(createWarning),
    survivors.length > 0 &&
      createCollapsible(
        false,
        `${formatCount(survivors.length, "mutant")} that no check notices`,
        createElement("pre", null, survivors.join("\n")),
      ),
    createFinalGateView(result),
    (score !== null || issues.length > 0) &&
      createElement(
        "h3",
        null,
        "Review",
        score !== null && createElement("span.soft", null, ` ${score} / 100, in the opinion of the auditor's model`),
      ),
    issues.map(createWarning),
    createElement("h3", null, "Changes", diff.files.length > 0 && createElement("span.soft", null, totals)),
    continued_branch && createElement("p.soft", null, `These include the earlier work on ${continued_branch}.`),
    createDiffView(diff, "None."),
  );
}

function createFinalGateView({ gated, checks, more_checks }) {
  const createVerdict = (passed) =>
    passed === null
      ? createElement("b", null, "not run")
      : createElement(passed ? "b.passed" : "b.failed", null, passed ? "passed" : "failed");
  const note = gated
    ? !checks.length && "The plan has no check for the final tree."
    : "It has not run on the latest tree.";
  return [
    createElement("h3", null, "Final gate"),
    note && createElement("p.soft", null, note),
    checks.map(({ command, passed, output }) =>
      createCollapsible(
        passed === false,
        [createElement("code", null, command), createVerdict(passed)],
        output && createElement("pre", null, output),
      ),
    ),
    more_checks > 0 && createElement("p.soft", null, `And ${formatInteger(more_checks)} more.`),
  ];
}
