// A reporter for `node --test` that yields JSON lines. Node's JUnit reporter omits the file in older releases.
import path from "node:path";

export default async function* reportResults(events) {
  const ancestorsByFile = new Map();
  for await (const { type, data } of events) {
    if (!["test:start", "test:pass", "test:fail"].includes(type)) continue;
    const names = [...(ancestorsByFile.get(data.file) ?? []).slice(0, data.nesting), data.name];
    ancestorsByFile.set(data.file, names);
    if (type === "test:start") continue;
    const file = path.relative(process.env.SWARM_TEST_ROOT, data.file ?? ".");
    const isFile = data.nesting === 0 && path.resolve(data.name) === data.file;
    const isContainer = isFile || data.details?.type === "suite";
    const record = { id: isFile ? file : `${file}::${names.join(" > ")}` };
    if (data.skip || data.todo) {
      Object.assign(record, { outcome: "skipped", skip_reason: typeof data.skip === "string" ? data.skip : "" });
    } else if (type === "test:fail") {
      if (isContainer && data.details?.error?.failureType === "subtestsFailed") continue;
      record.outcome = isContainer ? "error" : "failed";
    } else {
      if (isContainer && !isFile) continue;
      record.outcome = "passed";
    }
    yield `${JSON.stringify(record)}\n`;
  }
  yield '{"is_complete": true}\n';
}
