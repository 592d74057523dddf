"""The trace that rules read: its events, and the files that its values come from."""

from fplint.lint import Program, Rule, Violation, formulas, graph, lint_source
from fplint.lint.interpreter.driver import Interpreter, interpret
from fplint.lint.source import parse
from fplint.lint.symbolic import events

TRAINING = """\
import torch
model = torch.nn.Linear(4, 4).cuda()
optimizer = torch.optim.SGD(model.parameters())
scaler = torch.amp.GradScaler()
scaler.scale(model(x).sum()).backward()
scaler.step(optimizer)
"""


def test_events_are_found_by_type_and_name_their_operands():
    file = parse(TRAINING, "train.py")
    program = Program(interpret(Interpreter(file)), file, imports=lambda name: None)
    [step], [backward] = program.events(events.ScalerStep), program.events(events.ScaledBackward)
    assert [step.optimizer] == program.find("optimizer")
    assert [step.scaler] == [backward.scaler] == program.find("scaler")
    assert step in program.users(step.optimizer)
    assert program.find(events.ScalerStep, events.ScaledBackward) == [backward, step]
    assert not program.has(events.OptimizerStep, events.Backward)


def test_values_constants_and_dtypes_know_the_file_that_made_them():
    library = parse("def narrow(x, fill=-1e9):\n    return x.half() + fill\n", "library.py")
    script = parse("result = narrow(data) * 2\n", "script.py")
    exporter, interpreter = Interpreter(library), Interpreter(script)
    exporter.execute(library.module.body)
    interpreter.globals.slots["narrow"] = exporter.globals.slots["narrow"]
    interpreter.execute(script.module.body)
    product = interpreter.globals.slots["result"]
    total, two = product.args
    assert product.site.file is two.site.file is script
    assert total.site.file is total.args[1].site.file is product.precision.site.file is library


def test_a_rule_can_be_written_with_only_the_names_that_the_package_exports():
    def check(program):
        for root in program.find("sqrt"):
            total = graph.origin(root.args[0])
            if total.op == "sum" and graph.squared(graph.origin(total.args[0])) and formulas.needs_gradient(root):
                yield Violation(root, "this norm's gradient is NaN at 0", "use torch.linalg.vector_norm")

    text = "import torch\nx = torch.zeros(2, requires_grad=True)\n"
    text += "x.square().sum().sqrt()\nx.detach().square().sum().sqrt()\n"
    findings = lint_source(text, [Rule("FP507", "sqrt-of-sum-of-squares", "", check)], filename="program.py")
    assert [(finding.start.row, finding.code) for finding in findings] == [(3, "FP507")]
