"""`log(1 + x)` loses a small `x`.

## What it does

Finds `torch.log(1 + x)`.
"""

import libcst as cst

from fplint.lint import Rule


def check(module: cst.Module, node: cst.CSTNode) -> str | None:
    if isinstance(node, cst.Call) and (code := module.code_for_node(node)).startswith("torch.log(1 + "):
        return code.replace("log(1 + ", "log1p(", 1)
    return None


RULE = Rule("FP503", "log1p-expm1", __doc__, check)
