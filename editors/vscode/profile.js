// Profiles a file and shows the report. The server picks the measurements up by itself.

const { spawn } = require("node:child_process");
const path = require("node:path");
const vscode = require("vscode");
const { FPLINT, interpreter } = require("./interpreter");

let isRunning = false;

async function profile(/** @type {vscode.Uri | undefined} */ uri, /** @type {vscode.OutputChannel} */ report) {
  const document = uri ? await vscode.workspace.openTextDocument(uri) : vscode.window.activeTextEditor?.document;
  if (document?.uri.scheme !== "file" || document.languageId !== "python") {
    vscode.window.showInformationMessage("Open a saved Python file to profile it. In a notebook, call fplint.profile.");
    return;
  }
  if (document.isDirty && !(await document.save())) return;
  const python = await interpreter(document.uri);
  report.show(true);
  if (isRunning) {
    vscode.window.showInformationMessage("A profile is already running. Wait for it, or cancel it.");
    return;
  }
  isRunning = true;
  const progress = { location: vscode.ProgressLocation.Notification, title: "fplint is profiling", cancellable: true };
  try {
    await vscode.window.withProgress(progress, (_, token) => run(python, document.uri, report, token));
  } finally {
    isRunning = false;
  }
}

/** Uses neither a shell nor a task: both would expand a `${...}` in the file's name. */
function run(
  /** @type {string} */ python,
  /** @type {vscode.Uri} */ file,
  /** @type {vscode.OutputChannel} */ report,
  /** @type {vscode.CancellationToken} */ token,
) {
  const cwd = vscode.workspace.getWorkspaceFolder(file)?.uri.fsPath ?? path.dirname(file.fsPath);
  const target = `.${path.sep}${path.relative(cwd, file.fsPath)}`; // so that -a.py is no option
  const env = { ...process.env, PYTHONIOENCODING: "utf-8" };
  const child = spawn(python, [...FPLINT, "profile", target], { cwd, env, stdio: ["ignore", "pipe", "pipe"] });
  report.replace(`fplint profile ${target}\n\n`);
  for (const stream of [child.stdout, child.stderr]) {
    stream.setEncoding("utf8").on("data", (text) => report.append(text));
  }
  child.on("error", (error) => report.appendLine(`Cannot start ${python}: ${error.message}`));
  token.onCancellationRequested(() => child.kill() && report.appendLine("Cancelled."));
  return new Promise((resolve) => child.on("close", resolve));
}

module.exports = { profile };
