// Preloaded into Node processes. If the process is Jest, Vitest or Mocha, makes it write a report.
const fs = require("node:fs");
const path = require("node:path");

const DIRECTORY_VARIABLE = "SWARM_TEST_REPORT_DIRECTORY";
const args = process.argv.slice(2);
const hasOption = (pattern) => args.some((arg) => pattern.test(arg));

/** Create an empty report and return its path. A runner that a test starts from now on writes none. */
function createReport(extension) {
  const name = `${require("node:crypto").randomBytes(8).toString("hex")}.${extension}`;
  const reportPath = path.join(process.env[DIRECTORY_VARIABLE], name);
  fs.writeFileSync(reportPath, "");
  delete process.env[DIRECTORY_VARIABLE];
  if (process.env.SWARM_TEST_DEFER_FAILURE) deferFailure(reportPath);
  return reportPath;
}

/** Record a non-zero exit code beside the report and exit with 0, after the runner's own exit listeners have run. */
function deferFailure(reportPath) {
  const originalEmit = process.emit;
  process.emit = function (event, ...values) {
    const hasListeners = originalEmit.call(this, event, ...values);
    if (event === "exit" && process.exitCode) {
      fs.writeFileSync(`${reportPath}.deferred`, String(process.exitCode));
      process.exitCode = 0;
    }
    return hasListeners;
  };
}

function addOptions(...options) {
  const separatorIndex = process.argv.indexOf("--");
  process.argv.splice(separatorIndex < 0 ? process.argv.length : separatorIndex, 0, ...options);
}

function configureJest() {
  if (!hasOption(/^--(json|outputFile|listTests|showConfig|clearCache)/)) {
    addOptions("--json", `--outputFile=${createReport(hasOption(/^(--bail|-b)/) ? "bail.jest" : "jest")}`);
  }
}

function configureVitest() {
  if (["list", "bench", "init"].includes(args[0])) return;
  if (!hasOption(/^--reporter/)) {
    // `--reporter` replaces the configured reporters, and a later command may need the file that one of them writes.
    const configNames = fs.readdirSync(".").filter((name) => /^vite(st)?\.config\.\w+$/.test(name));
    if (configNames.some((name) => fs.readFileSync(name, "utf8").includes("outputFile"))) return;
    addOptions("--reporter=default");
  }
  globalThis.swarmTestReportPath = createReport("jsonl");
  addOptions(`--reporter=${path.join(__dirname, "vitest_reporter.mjs")}`);
}

function configureMocha(scriptPath) {
  const mocha = require("node:module").createRequire(scriptPath)("mocha");
  const { prototype } = (mocha.default ?? mocha).Runner;
  const originalEmit = prototype.emit;
  prototype.emit = function (event, ...values) {
    if (event === "start" && process.env[DIRECTORY_VARIABLE]) recordMochaRun(this, createReport("jsonl"));
    return originalEmit.call(this, event, ...values);
  };
}

function recordMochaRun(runner, reportPath) {
  const records = [];
  const addResult = (test, outcome) => {
    const file = path.relative(process.env.SWARM_TEST_ROOT, test.file ?? ".");
    records.push({ id: `${file}::${test.fullTitle()}`, outcome });
  };
  runner.on("pass", (test) => addResult(test, "passed"));
  runner.on("pending", (test) => addResult(test, "skipped"));
  runner.on("fail", (test) => addResult(test, test.type === "hook" ? "error" : "failed"));
  runner.once("end", () => {
    records.push({ is_complete: !(runner.failures && runner.suite.bail()) });
    fs.writeFileSync(reportPath, records.map((record) => `${JSON.stringify(record)}\n`).join(""));
  });
}

if (process.env[DIRECTORY_VARIABLE] && /jest|vitest|mocha|react-scripts/.test(process.argv[1] ?? "")) {
  try {
    const scriptPath = fs.realpathSync(process.argv[1]);
    if (hasOption(/^(--version|--help|-h)$/)) {
      // No test runs.
    } else if (/\/(jest(-cli)?\/bin\/jest|react-scripts\/scripts\/test)\.[cm]?js$/.test(scriptPath)) {
      configureJest();
    } else if (scriptPath.endsWith("/vitest/vitest.mjs")) {
      configureVitest();
    } else if (/\/mocha\/(bin\/_?mocha|lib\/cli\/cli)(\.[cm]?js)?$/.test(scriptPath)) {
      configureMocha(scriptPath);
    }
  } catch {
    // The runner still runs, and the counts in its summary are used.
  }
}
