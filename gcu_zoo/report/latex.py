"""A report as a LaTeX document, from which a paper can take single tables and figures."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence

from gcu_zoo.report.document import Answer, Block, Bullets, Command, Heading, Intervals, Picture, Table
from gcu_zoo.report.metrics import BLANK

_PREAMBLE = r"""% Compile with pdflatex. Its tables and figures need only booktabs and graphicx.
\documentclass{article}
\usepackage[utf8]{inputenc}
\usepackage[T1]{fontenc}
\IfFileExists{lmodern.sty}{\usepackage{lmodern}}{}
\usepackage[margin=2cm]{geometry}
\usepackage{booktabs}
\usepackage{graphicx}
\setlength{\parindent}{0pt}
\setlength{\parskip}{1ex}
% Tables and figures stay within their section.
\makeatletter\newcommand{\placefloats}{\ifx\@deferlist\@empty\else\clearpage\fi}\makeatother
\sloppy
\begin{document}"""
_ROWS_A_PAGE = 40
_LONGEST_CELL = 200  # TeX can't measure a row that is wider than a few metres.
_GREEK = (
    *("alpha", "beta", "gamma", "delta", "epsilon", "eta", "theta", "lambda"),
    *("mu", "pi", "rho", "sigma", "tau", "phi", "psi", "omega"),
)
_SIGNS = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    # After the end of a row, LaTeX would take these for its options.
    **{sign: f"{{{sign}}}" for sign in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    "±": r"$\pm$",
    "·": r"$\cdot$",
    "×": r"$\times$",
    "²": r"$^2$",
    "³": r"$^3$",
    "–": "--",
    "“": "``",
    "”": "''",
    **{
        unicodedata.lookup(f"GREEK SMALL LETTER {name.upper().replace('LAMBDA', 'LAMDA')}"): f"$\\{name}$"
        for name in _GREEK
    },
}
_NUMBER = re.compile(rf"[-+<×]? ?\d[-+\d.,e ±×to]*|{BLANK}")


def as_latex(blocks: Iterable[Block]) -> str:
    return "\n\n".join([_PREAMBLE, *filter(None, map(_latex, blocks)), r"\end{document}"]) + "\n"


def latex_text(text: object) -> str:
    """Text that LaTeX shows as typed. A letter that pdflatex has no shape for is given by its number."""
    typed = unicodedata.normalize("NFC", " ".join(str(text).split()))
    # A hyphen before a number is a minus sign, and two hyphens would merge into a dash.
    parts = ("".join(map(_letter, part)) for part in re.split(r"(?<=-)(?=-)", typed))
    return re.sub(r"(?<![^\s(])-(?=\d)", "$-$", "{}".join(parts))


def _letter(letter: str) -> str:
    if letter in _SIGNS:
        return _SIGNS[letter]
    if " " <= letter <= "~" or ("À" <= letter <= "ž" and letter.isalpha() and letter not in "ĦħĸĿŀŉŦŧ"):
        return letter
    return f"{{[}}U+{ord(letter):04X}{{]}}"


def _latex(block: Block) -> str:
    match block:
        case Heading(level, text):
            start = "\\placefloats\n" if level == 2 else ""
            return f"{start}\\{'sub' * (level - 1)}section*{{{latex_text(text)}}}"
        case Answer(text):
            return f"\\textbf{{{latex_text(text)}}}"
        case Intervals():
            return ""
        case Bullets(items):
            return _environment("itemize", "", [f"\\item {latex_text(item)}" for item in items])
        case Table():
            return "\n\\clearpage\n".join(_tables(block))
        case Picture(stem, _, caption):
            size = r"width=\linewidth,height=0.8\textheight,keepaspectratio"
            return _float("figure", [f"\\includegraphics[{size}]{{{stem}.pdf}}", _caption(caption)])
        case Command(text):
            return f"\\texttt{{{latex_text(text)}}}"
    return latex_text(block)


def _tables(table: Table) -> Iterator[str]:
    """One table a page, shrunk if it is too wide."""
    columns = zip(*table.rows, strict=True)
    alignment = "".join(
        "r" if all(_NUMBER.fullmatch(str(cell)) for cell in cells) else "l" for cells in columns
    )
    for start in range(0, len(table.rows), _ROWS_A_PAGE):
        rows = map(_row, table.rows[start : start + _ROWS_A_PAGE])
        lines = [r"\toprule", _row(table.header), r"\midrule", *rows, r"\bottomrule"]
        yield _float(
            "table",
            [
                _caption("Continued." if start else table.caption),
                r"\smallskip\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
                _environment("tabular", f"{{{alignment}}}", lines) + "}",
            ],
        )


def _row(cells: Sequence[object]) -> str:
    texts = (text if len(text) <= _LONGEST_CELL else f"{text[:_LONGEST_CELL]}..." for text in map(str, cells))
    return " & ".join(map(latex_text, texts)) + r" \\"


def _caption(text: str) -> str:
    return f"\\caption{{{latex_text(text)}}}"


def _float(kind: str, lines: Sequence[str]) -> str:
    return _environment(kind, "[!htbp]", [r"\centering", *lines])


def _environment(name: str, options: str, lines: Sequence[str]) -> str:
    return "\n".join([f"\\begin{{{name}}}{options}", *lines, f"\\end{{{name}}}"])
