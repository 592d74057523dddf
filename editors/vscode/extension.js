// Keeps `fplint server` running on the selected interpreter.

const { execFile } = require("node:child_process");
const { promisify } = require("node:util");
const vscode = require("vscode");
const { LanguageClient } = require("vscode-languageclient/node");
const { FPLINT, environments, interpreter } = require("./interpreter");
const { Profiler } = require("./profile");

const documentSelector = ["file", "untitled", "vscode-notebook-cell"].map((scheme) => ({ scheme, language: "python" }));

/** @type {LanguageClient | undefined} */
let client;
/** @type {vscode.OutputChannel} */
let log;
// Restarts wait for each other, so that two servers never run.
let restarts = Promise.resolve();

async function activate(/** @type {vscode.ExtensionContext} */ context) {
  log = vscode.window.createOutputChannel("fplint");
  context.subscriptions.push(
    log,
    new Profiler().register(),
    vscode.workspace.onDidChangeConfiguration((change) => change.affectsConfiguration("fplint") && restart()),
  );
  const selection = (await environments())?.onDidChangeActiveEnvironmentPath(restart);
  if (selection) context.subscriptions.push(selection);
  restart();
}

function restart() {
  restarts = restarts
    .then(stop)
    .then(start)
    .catch((error) => log.appendLine(String(error)));
}

async function start() {
  const folder = vscode.workspace.workspaceFolders?.[0].uri;
  const python = await interpreter(folder);
  const options = { cwd: folder?.fsPath };
  log.appendLine(`Starting fplint with ${python}`);
  const args = [...FPLINT, "server"];
  try {
    // A server without input ends at once. If it cannot start, the client would only say that it crashed.
    const trial = promisify(execFile)(python, args, options);
    trial.child.stdin?.end();
    await trial;
  } catch (error) {
    log.appendLine(error.message);
    explainMissing(python, error.code === "ENOENT");
    return;
  }
  client = new LanguageClient("fplint", { command: python, args, options }, { documentSelector, outputChannel: log });
  await client.start();
}

async function stop() {
  const old = client;
  client = undefined;
  await old?.dispose().catch((error) => log.appendLine(String(error)));
}

async function explainMissing(/** @type {string} */ python, /** @type {boolean} */ hasNoPython) {
  const name = python.replaceAll("](", "] ("); // a notification shows `[text](command:name)` as a link
  const word = name.includes(" ") ? `"${name}"` : name;
  const message = hasNoPython
    ? `fplint cannot find ${name}. Select a Python 3.11 or newer that has fplint installed.`
    : "fplint is not installed in the selected Python, or does not start. It needs Python 3.11 or newer. " +
      `To install it, run this in your clone of fplint: ${word} -m pip install ".[profile]"`;
  const choice = await vscode.window.showWarningMessage(message, "Try Again", "Select Interpreter", "Show Log");
  if (choice === "Try Again") restart();
  if (choice === "Show Log") log.show();
  if (choice === "Select Interpreter") {
    if (await environments()) vscode.commands.executeCommand("python.setInterpreter");
    else vscode.commands.executeCommand("workbench.action.openSettings", "fplint.interpreter");
  }
}

module.exports = { activate, deactivate: () => restarts.then(stop) };
