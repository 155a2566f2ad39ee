// The delivery bar and its dialogs: apply, make a branch, undo, and ask for changes.

/** The commit that was in view when a dialog opened. The server refuses to deliver any other. */
let reviewedCommit = "";

const canRequestChanges = () => Boolean(!embeddedRun && (run.live || (run.delivery && !groupId)));

function renderDelivery() {
  const { delivery } = run;
  $("#delivery").hidden = !delivery;
  if (!delivery) return;
  const url = /^https?:\/\//.test(delivery.pull_request) && delivery.pull_request;
  $("#delivery").className = delivery.is_applied || url ? "succeeded" : "running";
  renderChildren(
    $("#delivery-text"),
    createElement("h2", null, delivery.title),
    createElement(
      "p.prose",
      null,
      delivery.text,
      url && [" Pull request: ", createElement("a", { href: url, target: "_blank", rel: "noreferrer" }, url)],
    ),
  );
  $("#review").hidden = ui.view === "result";
  $("#request-changes").hidden = !canRequestChanges();
  $("#make-branch").hidden = Boolean(embeddedRun) || !delivery.branch;
  $("#undo").hidden = Boolean(embeddedRun) || !delivery.can_undo;
  $("#apply").hidden = Boolean(embeddedRun) || delivery.is_applied;
  renderChildren($("#apply"), delivery.is_partial ? "Apply completed tasks" : "Apply");
}

/** Disable the delivery buttons until `action` ends, since applying may run the checks again. */
async function runDeliveryAction(progressText, action) {
  $("#toast").hidden = true;
  $("#delivery-actions").disabled = true;
  renderChildren($("#delivery-progress"), progressText);
  try {
    await action();
  } finally {
    $("#delivery-actions").disabled = false;
    renderChildren($("#delivery-progress"));
  }
}

async function deliverWork(options) {
  try {
    await runDeliveryAction("Delivering…", async () => {
      const notices = await postCommand("apply", options);
      if (notices.length) showToast(notices.join("\n"));
    });
  } catch (error) {
    if (!(error instanceof RequestError)) throw error;
    showRefusal(error.message, options);
  }
}

/** Show why a delivery was refused, and offer each command-line option that `message` names. */
function showRefusal(message, options) {
  const form = $("#refusal form");
  form.reset();
  renderChildren($("#refusal-text"), message);
  for (const input of form.querySelectorAll("input"))
    input.parentElement.hidden = Boolean(options[input.name]) || !message.includes(input.dataset.option);
  form.querySelector(".primary").onclick = () =>
    deliverWork({ ...options, ...Object.fromEntries([...new FormData(form).keys()].map((name) => [name, true])) });
  $("#refusal").showModal();
}

function describeChangeRequest() {
  if (run.live) return "The leader gets this as a message, and can add or edit tasks.";
  const { follow_up_source, branch, is_applied } = run.delivery;
  const source =
    follow_up_source === "branch"
      ? `from the branch ${branch}, on which this work is saved first`
      : is_applied
        ? "from your workspace"
        : "from your workspace. That is not a git repository, so this work is applied to it first";
  return `A new run starts ${source}. It has the same models and budget, and you confirm its blueprint.`;
}

function openChangeRequest(path) {
  const input = $("#changes textarea");
  reviewedCommit = run.delivery?.commit ?? "";
  if (path) input.value += `${input.value && "\n"}In ${path}: `;
  renderChildren($("#changes-text"), describeChangeRequest());
  $("#changes").showModal();
  input.setSelectionRange(input.value.length, input.value.length);
}

function bindDeliveryControls() {
  const getOptions = (commit) => ({ commit, partial: run.delivery.is_partial });
  $("#apply").onclick = () => deliverWork(getOptions(run.delivery.commit));
  $("#undo").onclick = () => runDeliveryAction("Undoing…", () => postCommand("undo"));
  $("#request-changes").onclick = () => openChangeRequest();
  $("#make-branch").onclick = () => {
    reviewedCommit = run.delivery.commit;
    $("#branch form").reset();
    $("#branch [name=branch]").value = run.delivery.branch;
    $("#branch").showModal();
  };
  $("#branch form").onsubmit = ({ target: { elements } }) =>
    void deliverWork({
      ...getOptions(reviewedCommit),
      branch: elements.branch.value,
      pull_request: elements.pull_request.checked,
    });
  bindFormSubmit($("#changes form"), async ({ text }) => {
    if (reviewedCommit) switchRun(await postCommand("follow-up", { commit: reviewedCommit, text }));
    else await postCommand("send", { to: "leader", text });
    $("#changes").close();
  });
  for (const button of document.querySelectorAll("dialog [type=button]"))
    button.onclick = () => button.closest("dialog").close();
}
