// A Vitest reporter that writes JSON lines. Vitest's own JSON report omits unhandled errors, which fail a run.
import fs from "node:fs";
import path from "node:path";

const OUTCOME_BY_STATE = { pass: "passed", fail: "failed" };

function* iterateRecords(task, id, separator) {
  if (!task.tasks) {
    yield { id, outcome: OUTCOME_BY_STATE[task.result?.state] ?? "skipped", skip_reason: task.result?.note };
    return;
  }
  if (task.result?.errors?.length) yield { id, outcome: "error" };
  for (const child of task.tasks) yield* iterateRecords(child, id + separator + child.name, " > ");
}

export default class {
  onInit(vitest) {
    this.hasBailOption = Boolean(vitest.config.bail);
  }

  onTestRunEnd(modules, errors) {
    this.onFinished(modules.map((module) => module.task), errors);
  }

  // Called directly by Vitest 3 and earlier.
  onFinished(files = [], errors = []) {
    const getId = (file) => path.relative(process.env.SWARM_TEST_ROOT, file.filepath);
    const records = files.flatMap((file) => [...iterateRecords(file, getId(file), "::")]);
    const hasBailed = this.hasBailOption && records.some((record) => record.outcome === "failed");
    records.push(...errors.map((error) => ({ id: `Unhandled error: ${error.message}`, outcome: "error" })));
    records.push({ is_complete: !hasBailed });
    fs.writeFileSync(globalThis.swarmTestReportPath, records.map((record) => `${JSON.stringify(record)}\n`).join(""));
  }
}
