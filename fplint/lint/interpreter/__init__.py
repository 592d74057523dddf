"""An abstract interpreter that says what each expression of a file is.

`interpreter.interpret` runs the file once on symbolic values and leaves a trace: every tensor operation and every
event (an optimizer's step, a flag's write), in order, each with its operands and the context that it ran in.
`models/` holds what Python, torch and the training frameworks do when called. `facts/` answers the rules' questions
from the trace. Whatever cannot be decided stays unknown.
"""
