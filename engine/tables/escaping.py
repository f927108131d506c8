"""Keeps a user's name plain text in each format."""

import re
import unicodedata

_MARKDOWN = re.compile(r"[\\`*\[\]<>|~&$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?%?", re.IGNORECASE | re.ASCII)
_LATEX = {
    **{sign: "\\" + sign for sign in "#$%&_{}"},
    # After the end of a row, a bare [ or * would be read as an argument of it.
    **{sign: "{" + sign + "}" for sign in "[]*"},
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",
    "±": r"$\pm$",
    "−": "$-$",
    "–": "--",
    "↑": r"$\uparrow$",
    "↓": r"$\downarrow$",
    "⊗": r"$\otimes$",
    "≤": r"$\leq$",
    "≥": r"$\geq$",
}


def visible(text: str) -> str:
    """Spells out control characters, which could move a cursor, end a row or turn text around."""
    if text.isprintable():
        return text
    return "".join(
        sign if sign.isprintable() or unicodedata.category(sign) == "Zs" else ascii(sign)[1:-1]
        for sign in text
    )


def for_markdown(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", visible(text))


def for_latex(text: str) -> str:
    unligated = visible(text).replace("--", "-\0-").replace("--", "-\0-")
    return "".join(_LATEX.get(sign, sign) for sign in unligated).replace("\0", "{}")


def for_csv(text: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running the cell as a formula."""
    text = visible(text)
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(text)
    return f"'{text}" if is_formula else text
