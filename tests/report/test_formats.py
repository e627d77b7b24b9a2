import shutil
import subprocess
from html.parser import HTMLParser

import pytest
from made_up_runs import HIGH, LOW, make_run, make_runs

from gcu_zoo import load_report
from gcu_zoo.report.latex import latex_text

ODD_NAMES = [r"[a_b]&50%#$\input{x}~^", "*<b>ß|é ą σ 猫 🙂", "--\x07"]


def test_users_text_stays_text_in_latex():
    assert latex_text(r"a_b & 5% \end{x}") == r"a\_b \& 5\% \textbackslash{}end\{x\}"
    assert (
        latex_text("-0.19 to 1e-3, --select – σ猫") == r"$-$0.19 to 1e-3, -{}-select -- $\sigma${[}U+732B{]}"
    )


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_report_tex_compiles_with_odd_names_and_long_tables(runs, report):
    make_runs(runs, "relu", LOW)
    make_runs(runs, "gcu", HIGH, {"model.match": True})
    every_letter = "".join(map(chr, range(0xA0, 0x180)))
    for name in (*ODD_NAMES, every_letter[:120], every_letter[120:], *(f"other{i}" for i in range(45))):
        make_run(runs, name, 0, "diverged")
    report(plots=True)
    source = (runs / "report.tex").read_text(encoding="utf-8")
    for words in r"\toprule", r"matched gcu & 3 & -- & 91.33 $\pm$ 1.53", "{report_curves.pdf}":
        assert words in source
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "report.tex"]
    done = subprocess.run(command, cwd=runs, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0 and "Float too large" not in done.stdout, done.stdout[-2000:]


@pytest.mark.slow
def test_the_page_and_a_notebook_open_with_the_answer_and_fetch_nothing(runs):
    make_runs(runs, "relu", LOW)
    make_runs(runs, "<script>", HIGH)
    make_runs(runs, '"><img src=x>', LOW[:2])
    report = load_report(runs)
    for html in (runs / "report.html").read_text(encoding="utf-8"), report._repr_html_():
        tags, texts = parsed(html)
        names = [tag for tag, _ in tags]
        assert names.index("svg") < names.index("table") < names.index("img")
        assert not {"script", "link", "a"} & set(names) and "://" not in html
        assert all(given["src"].startswith("data:image/png") for _, given in tags if "src" in given)
        answer = 'By accuracy, <script> is better than relu; "><img src=x> gets no verdict against relu.'
        assert texts.index(answer) < texts.index("<script> against relu")
    assert repr(report) == str(report) and report.rows[2]["verdict"] == "better"


def parsed(html):
    parser, tags, texts = HTMLParser(), [], []
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed(html)
    return tags, texts


def test_the_plot_puts_each_interval_where_its_figures_are(runs, report):
    make_runs(runs, "relu", LOW)
    make_runs(runs, "gcu", HIGH)
    gcu = report().rows["gcu"]
    tags, _ = parsed((runs / "report.html").read_text(encoding="utf-8"))
    lines = {given["stroke"]: given for tag, given in tags if tag == "line"}
    zero, bar = lines["currentColor"], list(lines.values())[-1]
    origin, low, high = (float(place[:-1]) for place in (zero["x1"], bar["x1"], bar["x2"]))
    expected = float(gcu["difference_low"]) / float(gcu["difference_high"])
    assert (low - origin) / (high - origin) == pytest.approx(expected, abs=0.001)


@pytest.mark.parametrize("name", ["report.tex", "report.md", "report.html", "summary.csv"])
def test_a_users_own_file_stays_and_an_edited_report_is_kept(runs, cli, without_plots, name):
    make_runs(runs, "relu", LOW)
    file = runs / name
    file.write_text("Mine.")
    for _ in range(2):
        assert f"The report's is gcu-zoo_{name}" in cli("report", runs).out and file.read_text() == "Mine."
    ours = (runs / f"gcu-zoo_{name}").read_bytes()

    file.unlink()
    assert not load_report(runs).notes and not (runs / f"gcu-zoo_{name}").exists()
    file.write_bytes(ours + b"My edit.")
    assert "earlier_reports" in cli("report", runs).out and file.read_bytes() == ours
    assert not load_report(runs).notes
    assert [kept.read_bytes() for kept in (runs / "earlier_reports").iterdir()] == [ours + b"My edit."]


def test_a_users_picture_with_a_plots_name_is_not_deleted(runs, report):
    make_runs(runs, "relu", LOW)
    (runs / "report_selection.png").write_text("Mine.")
    report()
    assert (runs / "report_selection.png").read_text() == "Mine."
