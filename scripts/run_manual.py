"""Run the examples of the README and the manual, each page in a folder of its own.

python scripts/run_manual.py                                          # those that need nothing
python scripts/run_manual.py --have time transformers --photos DIR    # all that one machine can run

A comment such as <!-- needs: photos --> above an example says what it needs. An example that starts with a
file's name in a comment is saved as that file. A page's Python examples make up one script, as in a notebook.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Collection
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs/manual").glob("*.md"))]
EXAMPLE = re.compile(r"^(?:<!-- needs: (.+?) -->\n)?```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def script_of(page: Path, folder: Path, have: Collection[str]) -> str:
    """Save the page's files in the folder, and return a Python script that runs its examples in order."""
    parts = []
    for needs, language, code in EXAMPLE.findall(page.read_text(encoding="utf-8")):
        if needs and needs not in have:
            continue
        if named := re.match(r"# (\w+\.(py|yaml))\n", code):
            (folder / named[1]).write_text(code, encoding="utf-8")
        elif language == "python":
            parts.append(code)
        else:
            # A worker process imports the script again, and must not repeat the commands.
            command = f"__import__('subprocess').run(['bash', '-exc', {code!r}], check=True)"
            parts.append(f"if __name__ == '__main__':\n    {command}\n")
    return "\n".join(parts)


def run_page(page: Path, folder: Path, have: Collection[str] = ()) -> None:
    (folder / "examples.py").write_text(script_of(page, folder, have), encoding="utf-8")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run([sys.executable, "examples.py"], cwd=folder, env=os.environ | {"PATH": path}, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pages", nargs="*", type=Path, default=PAGES)
    parser.add_argument("--have", nargs="*", default=[])
    parser.add_argument("--photos", type=Path, help="a folder of class folders")
    args = parser.parse_args()
    for page in args.pages:
        with tempfile.TemporaryDirectory() as folder:
            if args.photos:
                Path(folder, "photos").symlink_to(args.photos.resolve())
            run_page(page, Path(folder), [*args.have, *(["photos"] if args.photos else [])])
        print(f"{page.name}: every example ran.", flush=True)


if __name__ == "__main__":
    main()
