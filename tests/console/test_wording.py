import ast
import re
from pathlib import Path

import ismstream
from ismstream.console.wording import in_console_words

# Where the messages come from that a page can show.
SHOWN = ("backfill", "jobs", "producers", "sinks", "state", "operations/backfill")


def texts(file):
    tree = ast.parse(file.read_text())
    passed = {id(one.value) for one in ast.walk(tree) if isinstance(one, ast.Expr)}  # docstrings
    passed |= {id(part) for one in ast.walk(tree) if isinstance(one, ast.JoinedStr) for part in one.values}
    for node in (node for node in ast.walk(tree) if id(node) not in passed):
        if isinstance(node, ast.JoinedStr):
            yield "".join(part.value if isinstance(part, ast.Constant) else "x" for part in node.values)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value


def test_no_message_names_a_command_or_a_flag_that_has_a_button():
    root = Path(ismstream.__file__).parent
    files = [file for folder in SHOWN for file in (root / folder).rglob("*.py")]
    files += [root / "operations" / f"{name}.py" for name in ("control", "dead_letters", "refill", "effects")]
    worded = [in_console_words(text) for file in files for text in texts(file)]
    plain = [re.sub("`ismstream (x|ddl|service)[^`]*`", "", text) for text in worded]  # built in parts, or no button's
    assert sum("“" in text for text in worded) > 30
    assert [text for text in plain if re.search(r"ismstream (task|batch|backfill|verify)|(^| )--[a-z]", text)] == []


def test_a_remedy_keeps_the_serial_that_it_names():
    remedy = "To deliver all, run `ismstream task pause a` and `ismstream task set-serial a 0`."
    assert in_console_words(remedy) == "To deliver all, press “Pause” and “Set serial” with 0."
