// The blueprint: the plan that waits for confirmation, as a card for each task beside the plan's own terms.

function renderBlueprint() {
  const hasTasks = blueprint?.tasks.length > 0;
  $("#run").classList.toggle("confirming", Boolean(blueprint));
  $("#run").classList.toggle("text-only", Boolean(blueprint) && !hasTasks);
  $("#blueprint").hidden = !blueprint;
  $("#proposed").hidden = !hasTasks;
  if (!blueprint) return;
  const fullText = createElement("p.prose", null, run.question.text);
  renderChildren(
    $("#terms"),
    createWarning(blueprint.warning),
    Object.entries(blueprint.sections).map(([title, lines]) =>
      createElement(
        "div",
        null,
        createElement("h3", null, title),
        lines.map((line) => createElement("p.prose", null, line)),
      ),
    ),
    hasTasks ? createCollapsible(false, "The blueprint as text", fullText) : fullText,
  );
  renderChildren(
    $("#proposed"),
    blueprint.tasks.filter(({ name }) => matchesFilter(tasks.get(name))).map(createTaskCard),
  );
}

function createTaskCard({ name, after, who, description, facts, warnings }) {
  return createElement(
    "article.card.stack",
    { "data-key": name, "aria-current": name === ui.task ? "true" : null },
    createElement("h3", null, createTaskLink(name), who && createElement("span.soft", null, ` by ${who}`)),
    description && createElement("p.prose", null, description),
    createFactList([["After", after.map(createTaskLink)], ...createCodeFacts(facts)]),
    warnings.map(createWarning),
  );
}
