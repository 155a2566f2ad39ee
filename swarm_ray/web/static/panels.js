// The text panels: summary, banner, budget, merge queue, feed and task table.

const EMPTY_FEED_TEXT = {
  mail: "Nobody has written yet.",
  notes: "No shared notes yet.",
  notices: "Nothing to report.",
  activity: "",
};
const MAX_QUEUE_ROWS = 100;
const capitalize = (word) => word[0].toUpperCase() + word.slice(1);

function renderSummary() {
  const counts = Object.fromEntries(STATUSES.map((status) => [status, 0]));
  for (const task of tasks.values()) counts[task.status]++;
  const isCriticalTaskRunning = tasks.get(run.critical.at(-1))?.status === "running";
  const pathSeconds = run.critical_seconds + (isCriticalTaskRunning ? getElapsedSeconds() - run.seconds : 0);
  const statistics = {
    "Tasks done": [
      formatInteger(counts.completed),
      createElement("span.soft", null, ` / ${formatInteger(tasks.size)}`),
    ],
    Elapsed: formatDuration(getElapsedSeconds()),
    "Critical path": pathSeconds && formatDuration(pathSeconds),
    Tokens: formatCompactNumber(run.tokens),
    Cached: run.cached && formatCompactNumber(run.cached),
    Cost: run.usd !== null && formatDollars(run.usd),
  };
  const title = run.goal || `A plan of ${formatInteger(tasks.size)} task${tasks.size === 1 ? "" : "s"}`;
  const waiting = run.live && run.question;
  document.title = joinWithDots(
    `${counts.completed}/${tasks.size} ${waiting ? "waiting for you" : run.status}`,
    run.workspace,
    "swarm-ray",
  );
  $("#status").className = `pill ${run.status}`;
  $("#goal").title = title;
  renderChildren($("#status"), run.status);
  renderChildren($("#goal"), title);
  renderChildren($("#workspace"), run.workspace);
  renderChildren(
    $("#phases"),
    run.phases.map((phase) => createElement("li", { "aria-current": phase === run.phase ? "step" : null }, phase)),
  );
  renderChildren(
    $("#figures"),
    Object.entries(statistics).map(([label, value]) =>
      value ? createElement("div", null, createElement("dt", null, label), createElement("dd", null, value)) : null,
    ),
  );
  renderChildren(
    $("#progress"),
    STATUSES.map((status) => createElement(`i.${status}`, { style: `flex: ${counts[status]}` })),
  );
  renderChildren(
    $("#filters"),
    STATUSES.filter((status) => counts[status] || ui.statuses.has(status)).map((status) =>
      createElement(
        `button.key.${status}`,
        { "data-status": status, "aria-pressed": ui.statuses.has(status) },
        status,
        createElement("span.soft", null, formatInteger(counts[status])),
      ),
    ),
  );
}

function renderBanner() {
  const { question, status, live, cause } = run;
  const hasOpenQuestion = question && (live || status === "paused");
  const questionText = blueprint ? "Nothing has started. Confirm the plan, or say what to change." : question?.text;
  const text = [hasOpenQuestion ? questionText : run.reason, run.driver_error].filter(Boolean).join("\n");
  const resumable = !embeddedRun && !live && status !== "succeeded" && !hasOpenQuestion;
  $("#banner").hidden = !(resumable || (text && (status !== "succeeded" || run.driver_error)));
  $("#banner").className = hasOpenQuestion ? "paused" : status;
  renderChildren(
    $("#said"),
    createElement(
      "h2",
      null,
      hasOpenQuestion ? `${question.by} asks` : cause === "budget" ? "Out of budget" : capitalize(status),
    ),
    createElement("p.prose", null, text),
  );
  $("#cancel").hidden = $("#send").hidden = Boolean(embeddedRun) || !live;
  $("#answer").hidden = Boolean(embeddedRun) || !hasOpenQuestion;
  $("#verdict").hidden = $("#answer").hidden || !blueprint;
  $("#answer textarea").placeholder = blueprint ? "What should change?" : "Your answer";
  $("#answer button").className = blueprint ? "" : "primary";
  renderChildren($("#answer button"), blueprint ? "Amend" : "Answer");
  const form = $("#resume");
  for (const name of ["tokens", "usd"]) {
    const [input, total] = [form.elements[name], run.suggested_limits[name]];
    input.disabled = input.parentElement.hidden = cause !== "budget" || !total;
    input.defaultValue = total ?? "";
  }
  form.hidden = !resumable;
  renderChildren(form.querySelector("button"), cause === "budget" ? "Top up and resume" : "Resume");
  renderChildren(
    $("#addresses"),
    run.addresses.map((value) => createElement("option", { value })),
  );
}

/** Render the budget bars. An account with no limit shows its share of the run's total. */
function renderBudget() {
  const createBar = (fraction) => createElement("i", { style: `width: ${clamp(fraction, 0, 1) * 100}%` });
  renderChildren(
    $("#budget"),
    run.bars.map(({ kind, name, tokens, counted, usd, cap_tokens, cap_usd, used, held, warn }) => {
      const money = cap_usd ? `${formatDollars(usd)} of ${formatDollars(cap_usd)}` : usd && formatDollars(usd);
      const amount = cap_tokens
        ? `${formatCompactNumber(counted)} of ${formatCompactNumber(cap_tokens)}`
        : formatCompactNumber(tokens);
      const label = { run: "Tokens", tier: `Tier ${name}`, role: name === "pm" ? "PM" : name && capitalize(name) }[
        kind
      ];
      const fraction = used ?? tokens / (run.tokens || 1);
      const meter = {
        role: "meter",
        "aria-label": label,
        "aria-valuenow": Math.round(fraction * 100),
        title: used === null ? "Its share of what was spent" : "Spent, and held for calls under way",
      };
      return createElement(
        "div.spend",
        null,
        createElement("span", null, label),
        createElement(
          "span.soft",
          null,
          joinWithDots(amount, money, used === null && `${Math.round(fraction * 100)}% of spend`),
        ),
        createElement(
          `div.meter.${used === null ? "pending" : warn ? "paused" : "critical"}`,
          meter,
          createBar(fraction),
          createBar(held),
        ),
      );
    }),
  );
}

/** Render what each task and role is doing, in the side panel and in the open task's panel. */
function renderActivities() {
  $("#now").hidden = !run.activities.length;
  renderChildren(
    $("#activities"),
    run.activities.map((activity) =>
      createActivityBlock(
        activity,
        3,
        activity.task ? createTaskLink(activity.task) : createElement("b", null, activity.name),
      ),
    ),
  );
  if ($("#task-activity")) renderChildren($("#task-activity"), createTaskActivity());
}

function renderMergeQueue() {
  const { tasks: names, batches } = run.merge_queue;
  const describeEntry = (name) => {
    const sizes = batches.filter((batch) => batch.includes(name)).map((batch) => batch.length);
    return sizes.length ? `testing in a batch of ${Math.min(...sizes)}` : "waiting";
  };
  $("#queue").hidden = !names.length;
  renderChildren($("#queue-size"), formatCount(names.length, "change"));
  renderChildren(
    $("#queue ol"),
    names
      .slice(0, MAX_QUEUE_ROWS)
      .map((name) =>
        createElement("li", null, createTaskLink(name), createElement("span.soft", null, describeEntry(name))),
      ),
  );
}

function createActivityBlock({ text, start, output }, lineCount, label) {
  const seconds = Math.max(1, Math.round(getElapsedSeconds() - start));
  return createElement(
    "div.block",
    null,
    createElement(
      "div",
      null,
      label,
      createElement("code", { title: text }, text),
      createElement("span", null, formatDuration(seconds)),
    ),
    output.length > 0 && createElement("pre", null, output.slice(-lineCount).join("\n")),
  );
}

function renderFeed() {
  renderChildren(
    $("#topics"),
    Object.keys(feed).map((topic) =>
      createToggleButton(
        "topic",
        topic,
        capitalize(topic),
        run.counts[topic] > 0 && createElement("span.soft", null, formatCompactNumber(run.counts[topic])),
      ),
    ),
  );
  const items = feed[ui.topic].toReversed().map(({ at, by, to, text }) => {
    const [time, body] = [
      createElement("time", null, formatDuration(at).replace(/\d+ms/, "0s")),
      createElement("p.prose", null, text),
    ];
    return createElement(
      "li",
      null,
      by
        ? [
            createElement(
              "b",
              null,
              by,
              to && [createElement("span.soft", null, " to "), to === "*" ? "everyone" : to],
            ),
            time,
            body,
          ]
        : [body, time],
    );
  });
  const more =
    run.counts[ui.topic] > items.length && createElement("li.soft", null, "`swarm-ray logs` has the earlier ones.");
  renderChildren($("#feed"), items.length ? [items, more] : createElement("li.soft", null, EMPTY_FEED_TEXT[ui.topic]));
}

async function renderMainView() {
  const view = blueprint ? "graph" : ui.view;
  const [panel, cacheKey] = [
    $("#sheet"),
    view === "result" ? joinWithDots(run.id, run.head, run.phase, run.status, run.delivery?.title) : "",
  ];
  const stale = panel.dataset.cacheKey !== cacheKey;
  panel.dataset.cacheKey = cacheKey;
  panel.hidden = view === "graph";
  $("#time").hidden = view === "result" || Boolean(blueprint);
  $("#graph").hidden = !panel.hidden;
  renderChildren(
    $("#views"),
    ["graph", "list", "result"].map((name) => createToggleButton("view", name, capitalize(name))),
  );
  if (view === "list") renderChildren(panel, createTaskTable());
  if (!cacheKey || !stale) return;
  const result = await dataSource.result();
  if (panel.dataset.cacheKey === cacheKey) renderChildren(panel, createResultView(result));
}

function createTaskTable() {
  const matchingTasks = [...tasks.values()].filter(matchesFilter);
  if (!matchingTasks.length) return createEmptyState("No task matches.");
  const getCells = (task) => [
    createTaskLink(task.name),
    task.is_merging ? "merging" : task.status,
    createEvidenceLabel(task),
    task.who,
    task.attempts || "",
    task.claims.length ? formatDuration(getTaskSeconds(task)) : "",
    task.tokens ? formatInteger(task.tokens) : "",
    task.cached ? formatInteger(task.cached) : "",
    task.usd ? formatDollars(task.usd) : "",
  ];
  return [
    createTable(
      ["Task", "Status", "Evidence", "Who", "Attempts", "Time", "Tokens", "Cached", "Cost"],
      matchingTasks.slice(0, ui.rows).map(getCells),
    ),
    matchingTasks.length > ui.rows &&
      createElement(
        "p.empty",
        null,
        createToggleButton("rows", ui.rows * 2, `Show more of the ${formatInteger(matchingTasks.length)}`),
      ),
  ];
}
