"""Decides which runs of the interpreter a file needs, and what each one's violations rest on.

The first run is of the file alone. The others cost as much again, so each is made only if it may find
more, and the project is asked for evidence or callers only once there is a violation that depends on them.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice, zip_longest
from typing import NamedTuple

import libcst as cst

from fplint.lint.interpreter.driver import Interpreter, interpret
from fplint.lint.interpreter.imports import Linker
from fplint.lint.interpreter.scenarios import interpret_scenario, probe_functions
from fplint.lint.project.neighbours import ANY_MODEL, Clue, Mode, Neighbours, Symbol
from fplint.lint.query.program import Program
from fplint.lint.query.seeds import depends_on_format, is_plausible_seed
from fplint.lint.query.training import depends_on_caller, is_only_for_training, training_steps
from fplint.lint.rule import Rule, Sees, Violation
from fplint.lint.source import SourceFile, SourceNode
from fplint.lint.symbolic import events
from fplint.lint.symbolic.context import Scenario
from fplint.lint.symbolic.dtypes import BFLOAT16, FLOAT16
from fplint.lint.symbolic.machine import ImportUse
from fplint.lint.symbolic.switches import Switch
from fplint.lint.symbolic.values import Obj, Value

MAX_SWITCHES = 3  # that one file, or one caller, is run again with
MAX_CALLERS = 12  # of one file
MAX_CALLER_LINES = 1000  # after which no more of them are started


Premises = tuple[Clue | tuple[str, SourceNode | None], ...]
_Owner = tuple[Symbol, SourceNode | None]  # a class or a function, and its name in its definition


ViolationKey = tuple[str, cst.CSTNode]  # a rule's code and the node that it reports


class Found(NamedTuple):
    violation: Violation
    premises: Premises = ()  # the option, evidence or assumption that its run rests on


class Runs:
    def __init__(
        self,
        file: SourceFile,
        rules: Sequence[Rule],
        imports: Callable[[str], str | None],
        neighbours: Neighbours,
        assume: Sequence[str],
    ) -> None:
        self._file = file
        self._rules = rules
        self._imports = imports
        self._neighbours = neighbours
        self._assume = assume
        self._guessing = {rule.code for rule in rules if rule.sees is Sees.GUESSES}
        self._found: dict[ViolationKey, Found] = {}
        self._failing_on_half: dict[str, None] = {}  # the functions that would go wrong on a half input

    def violations(self) -> dict[ViolationKey, Found]:
        """Returns the first violation of each rule at each node of the file."""
        m = Interpreter(self._file)
        program = self._program(interpret(m))
        self._keep(program, Sees.FILE)
        if program.is_test or not any(rule.sees > Sees.FILE for rule in self._rules):
            return self._found
        steps = list(training_steps(program))
        linker = Linker(self._file, self._neighbours)
        uses = _uses_worth_following(program, trains=bool(steps))
        if any(linker.target(m, imported, use, args) for imported, use, args in m.unfollowed if use in uses):
            self._run_linked(self._file, linker)
        else:
            self._run_switches(m, program, None)
        may_be_half = "torch" in self._file.text and (self._assume or self._neighbours.may_have_evidence())
        if may_be_half and any(rule.sees >= Sees.SCENARIOS for rule in self._rules):
            self._run_scenarios(self._file, linker)
        open_steps = (step for step in steps if depends_on_caller(program, step))
        self._run_callers(name for step in open_steps for name in _definitions_around(step))
        return self._found

    def _program(self, trace: list[Value]) -> Program:
        return Program(trace, self._file, self._imports)

    def _check(self, program: Program, sees: Sees) -> Iterator[tuple[ViolationKey, Violation]]:
        """Yields the violations in this file that are new."""
        for rule in self._rules:
            if rule.sees < sees or (program.is_test and not rule.in_tests):
                continue
            for violation in rule.check(program):
                node = violation.at.node
                if node and self._is_here(violation.at) and (rule.code, node) not in self._found and _holds(violation):
                    yield (rule.code, node), violation

    def _is_here(self, value: Value) -> bool:
        return value.site is not None and value.site.file is self._file

    def _keep(self, program: Program, sees: Sees) -> None:
        for key, violation in self._check(program, sees):
            self._found[key] = Found(violation)

    def _run_linked(self, entry: SourceFile, linker: Linker) -> None:
        m = Interpreter(entry, linker)
        program = self._program(interpret(m))
        self._keep(program, Sees.PROJECT)
        self._run_switches(m, program, linker)

    def _run_switches(self, usual: Interpreter, program: Program, linker: Linker | None) -> None:
        """Runs again with each option that the usual run found to switch half precision on."""
        entry = usual.globals.file
        steps = (*training_steps(program), *program.find(events.Backward))
        if not any(map(self._is_here, program.trace)):
            return
        # In code that does not train, float16 shows nearly all that bfloat16 would, so one run is enough.
        count = MAX_SWITCHES if any(map(self._is_here, steps)) else 1

        def rank(switch: tuple[Switch, SourceNode | None]) -> tuple[bool, bool]:
            """Puts the entry file's own options first and, if there is only one run, float16 before bfloat16."""
            options, site = switch
            return site is None or site.file is not entry, count == 1 and "bf" in str(options)

        for switch, site in sorted(usual.switches.items(), key=rank)[:count]:
            program = self._program(interpret(Interpreter(entry, linker, dict(switch))))
            for key, violation in self._check(program, Sees.PROJECT):
                if violation.because and violation.because.is_half:
                    self._found[key] = Found(violation, ((_described(switch), site),))

    def _run_scenarios(self, entry: SourceFile, linker: Linker) -> None:
        for under_autocast in (False, True):
            for dtype in (FLOAT16, BFLOAT16):
                bfloat16_adds_nothing = self._run_scenario(entry, linker, Scenario(dtype, under_autocast))
                if bfloat16_adds_nothing:
                    break

    def _run_scenario(self, entry: SourceFile, linker: Linker, scenario: Scenario) -> bool:
        """Keeps the violations that have evidence. Returns whether bfloat16, with its wider range, would add none."""
        m = Interpreter(entry, linker, scenario=scenario)
        interpret_scenario(m, scenario)
        if entry is self._file:
            probe_functions(m, scenario, with_methods=bool(self._guessing))
        program = self._program(m.live_trace)
        unconfirmed = set()
        for key, violation in self._check(program, Sees.SCENARIOS):
            if not is_plausible_seed(program, violation.because):
                continue
            owners = list(_classes_around(violation.at))
            is_guess = bool(violation.because and violation.because.seed and violation.because.seed.origin == "guess")
            if is_guess or violation.at.context.root.is_probe:
                names = dict.fromkeys(_definitions_around(violation.at))
                if key[0] not in self._guessing:
                    # Methods are probed only when a rule guesses, which must not change the other rules' findings.
                    if not owners and not is_guess:
                        self._failing_on_half.update(names)
                    continue
                owners = [(Symbol(self._file.name, name), None) for name in names]
                if not scenario.under_autocast:
                    owners.append((ANY_MODEL, None))
            if premises := self._premises(program, owners, violation, scenario):
                self._found[key] = Found(violation, premises)
            else:
                unconfirmed.add(key)
        return unconfirmed <= self._found.keys() and not depends_on_format(program)

    def _premises(self, program: Program, owners: list[_Owner], violation: Violation, scenario: Scenario) -> Premises:
        """Returns what shows that one of the owners runs as the scenario assumes, or nothing."""
        if owners and scenario.dtype in self._assume:
            how = "to run under autocast in" if scenario.under_autocast else "to be cast to"
            symbol, site = owners[0]
            return ((f"{symbol.name} is assumed {how} {scenario.dtype}", site or violation.at.site),)
        seed = violation.because and violation.because.seed
        modes = [Mode.AUTOCAST] if scenario.under_autocast else [Mode.CAST]
        if not scenario.under_autocast and seed and seed.origin != "buffers":
            modes.append(Mode.LOAD)
        found = (each for symbol, _ in owners for each in self._neighbours.evidence(symbol))
        if is_only_for_training(program, violation.at):
            found = (each for each in found if each.is_for_training)
        return next((each.clues for each in found if each.mode in modes and each.dtype == scenario.dtype), ())

    def _run_callers(self, training: Iterable[str]) -> None:
        """Runs from the other files that call these definitions, or those that would go wrong on a half input."""
        names = dict.fromkeys((*self._failing_on_half, *training))
        found = (self._neighbours.callers(Symbol(self._file.name, name)) for name in names)
        entries: dict[Symbol, set[Symbol]] = {}
        for caller in filter(None, chain.from_iterable(zip_longest(*found))):  # each name's nearest comes first
            entries.setdefault(caller.entry, set()).update(caller.through)
        lines_left = MAX_CALLER_LINES
        for symbol, through in islice(entries.items(), MAX_CALLERS):
            linker = Linker(self._file, self._neighbours, through)
            if lines_left <= 0 or (entry := linker.part(symbol)) is None:
                continue
            lines_left -= sum(
                linker.definition(each).length for each in {symbol, *through} if each.file != self._file.name
            )
            if linker.definition(symbol).is_module and any(each.name in self._failing_on_half for each in through):
                self._run_scenarios(entry, linker)
            else:
                self._run_linked(entry, linker)


def _uses_worth_following(program: Program, *, trains: bool) -> set[ImportUse]:
    if trains:
        return {ImportUse.DTYPE, ImportUse.BASE, ImportUse.CALL}
    if program.has(events.ReducedLoad):  # the model may be handed to a Trainer, through a base class of another file
        return {ImportUse.DTYPE, ImportUse.BASE}
    return {ImportUse.DTYPE}


def _holds(violation: Violation) -> bool:
    """Returns False where the code expects an error, or is in a branch that may contradict the violation's dtype."""
    context, because = violation.at.context, violation.because
    is_contradicted = because is not None and context.guard is not None and because.guard is not context.guard
    return not context.expects_error and not is_contradicted


def _described(switch: Switch) -> str:
    """Returns words such as "with fp16 = True", without the function or the object that an option belongs to."""
    names = ((option.rpartition("(")[2].rstrip(")").rpartition(".")[2], value) for option, value in switch)
    return "with " + " and ".join(f"{name} = {value!r}" for name, value in names)


def _classes_around(value: Value) -> Iterator[_Owner]:
    """Yields the classes of the objects whose methods led to the value, innermost first, each with its name's node."""
    for call in value.context.stack():
        if isinstance(call.receiver, Obj) and call.receiver.cls:
            for cls in call.receiver.cls.method_order:
                if cls.site and isinstance(cls.node, cst.ClassDef):
                    yield Symbol(cls.site.file.name, cls.name), SourceNode(cls.site.file, cls.node.name)


def _definitions_around(value: Value) -> Iterator[str]:
    """Yields the names through which another file could get to the value."""
    for call in value.context.stack():
        yield call.receiver.cls.name if isinstance(call.receiver, Obj) and call.receiver.cls else call.name
