"""How the linter's time grows with a file's length, as ratios of CPU time within one run.

python benchmarks/lint_scaling.py
"""

import re
import time
from collections.abc import Callable
from importlib.metadata import distribution
from pathlib import Path

from fplint.lint import lint_source
from fplint.workspace.rules import all_rules

MODEL = Path(str(distribution("transformers").locate_file("transformers/models/llama/modeling_llama.py")))
STEP = """\
for x in batches:
    with torch.autocast("cuda"):
        loss = torch.log(1 + model(x).sum())
    total += loss.half()
    scaler.scale(loss).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
"""
SETUP = "import torch\nscaler, total = torch.amp.GradScaler(), torch.zeros(1).half()\n"


def copies(count: int) -> str:
    """Returns copies with names of their own. With the same names, each would also run the last one's layers."""
    text = MODEL.read_text(encoding="utf-8")
    defined = re.compile(r"\b(" + "|".join(re.findall(r"^(?:class|def) (\w+)", text, re.MULTILINE)) + r")\b")
    return "".join(defined.sub(rf"\1_{index}", text) for index in range(count))


FILES: dict[str, Callable[[int], str]] = {
    "Llama's modeling file, repeated": copies,
    "one script, with findings all through it": lambda n: SETUP + STEP * 50 * n,
    "a chain of functions": lambda n: (
        "import torch\n" + "".join(f"def f{i + 1}(x):\n    return f{i}(x.half()) + f{i}(x)\n" for i in range(50 * n))
    ),
}


def seconds(text: str) -> float:
    def once() -> float:
        start = time.process_time()
        lint_source(text, all_rules(), filename="model.py")
        return time.process_time() - start

    return min(once() for _ in range(2))


if __name__ == "__main__":
    for name, text_of in FILES.items():
        print(f"{name}: ten times the lines take {seconds(text_of(10)) / seconds(text_of(1)):.1f}x the time")
