// Profiles a file and shows the report beside it. The server picks the measurements up by itself.

const { spawn } = require("node:child_process");
const path = require("node:path");
const vscode = require("vscode");
const { FPLINT, interpreter } = require("./interpreter");

// A document opens at its top, where the verdict is. The Output panel would scroll to the end.
const REPORT = vscode.Uri.from({ scheme: "fplint", path: "fplint profile" });
const PROGRESS = { location: vscode.ProgressLocation.Notification, title: "fplint is profiling", cancellable: true };

class Profiler {
  #log = vscode.window.createOutputChannel("fplint profile");
  #changed = new vscode.EventEmitter();
  #report = "";
  #isRunning = false;

  register() {
    const provider = { onDidChange: this.#changed.event, provideTextDocumentContent: () => this.#report };
    return vscode.Disposable.from(
      this.#log,
      vscode.workspace.registerTextDocumentContentProvider(REPORT.scheme, provider),
      vscode.commands.registerCommand("fplint.profile", (uri) => this.#profile(uri)),
    );
  }

  async #profile(/** @type {vscode.Uri | undefined} */ uri) {
    const document = uri ? await vscode.workspace.openTextDocument(uri) : vscode.window.activeTextEditor?.document;
    if (document?.uri.scheme !== "file" || document.languageId !== "python") {
      vscode.window.showInformationMessage("Open a saved Python file to profile. In a notebook, call fplint.profile.");
      return;
    }
    if (document.isDirty && !(await document.save())) return;
    const python = await interpreter(document.uri);
    if (this.#isRunning) {
      vscode.window.showInformationMessage("A profile is already running. Wait for it, or cancel it.");
      return;
    }
    this.#isRunning = true;
    const report = await vscode.window
      .withProgress(PROGRESS, (_, token) => this.#run(python, document.uri, token))
      .finally(() => (this.#isRunning = false));
    if (!report) {
      this.#log.show(true);
      return;
    }
    this.#report = report;
    this.#changed.fire(REPORT);
    await vscode.window.showTextDocument(REPORT, { viewColumn: vscode.ViewColumn.Beside, preserveFocus: true });
  }

  /** Returns the report, if there is one. Uses neither a shell nor a task: both expand a `${...}` in a file's name. */
  #run(/** @type {string} */ python, /** @type {vscode.Uri} */ file, /** @type {vscode.CancellationToken} */ token) {
    const cwd = vscode.workspace.getWorkspaceFolder(file)?.uri.fsPath ?? path.dirname(file.fsPath);
    const target = `.${path.sep}${path.relative(cwd, file.fsPath)}`; // so that -a.py is no option
    const env = { ...process.env, PYTHONIOENCODING: "utf-8" };
    const child = spawn(python, [...FPLINT, "profile", target], { cwd, env, stdio: ["ignore", "pipe", "pipe"] });
    let report = "";
    this.#log.clear();
    child.stdout.setEncoding("utf8").on("data", (text) => (report += text));
    child.stderr.setEncoding("utf8").on("data", (text) => this.#log.append(text));
    child.on("error", (error) => this.#log.appendLine(`Cannot start ${python}: ${error.message}`));
    token.onCancellationRequested(() => child.kill() && this.#log.appendLine("Cancelled."));
    return new Promise((resolve) => child.on("close", () => resolve(report)));
  }
}

module.exports = { Profiler };
