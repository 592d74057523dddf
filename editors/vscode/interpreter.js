// Finds the Python that runs fplint.

const vscode = require("vscode");

// -P keeps the project's own files, such as a random.py, from being imported in place of Python's.
const FPLINT = ["-P", "-m", "fplint"];

/** Returns the Python extension's environments API, if that extension is installed and starts. */
async function environments() {
  try {
    return (await vscode.extensions.getExtension("ms-python.python")?.activate())?.environments;
  } catch {
    return undefined;
  }
}

/** Returns the interpreter for a file or folder. */
async function interpreter(/** @type {vscode.Uri | undefined} */ resource) {
  const api = await environments();
  const selected = await api?.resolveEnvironment(api.getActiveEnvironmentPath(resource));
  return (
    selected?.executable.uri?.fsPath ||
    vscode.workspace.getConfiguration("fplint", resource).get("interpreter") ||
    (process.platform === "win32" ? "python" : "python3")
  );
}

module.exports = { FPLINT, environments, interpreter };
