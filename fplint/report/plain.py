"""Keep users' text from steering the terminal."""


def plain(text: str) -> str:
    r"""Return the text on one line, with what cannot be printed spelt as in Python: `\n`, `\x1b`, `\u202e`."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def quoted(text: str) -> str:
    """Return the text as a Python string literal on one printable line."""
    return '"' + plain(text.replace("\\", "\\\\").replace('"', '\\"')) + '"'
