"""The tutorial prints what it shows, and every `usertune` command in the manual is one that the parser accepts."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.hub import hub_folder
from usertune.cli import _parse, _parsers

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCED_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
NUMBER = re.compile(r"-?\d+(?:[.,]\d+)*(?:e[-+]?\d+)?")


def tutorial_steps():
    """Returns each block of commands with the block of output that follows it."""
    blocks = FENCED_BLOCK.findall((ROOT / "docs/tutorial.md").read_text(encoding="utf-8"))
    assert [language for language, _ in blocks] == ["sh", "text"] * (len(blocks) // 2)
    return [(commands, output) for (_, commands), (_, output) in zip(blocks[::2], blocks[1::2], strict=True)]


def run_in(folder, commands):
    """Returns what the commands print in a stand-in for the repository's root, with paths relative to it."""
    if not (folder / "examples").exists():
        (folder / "examples").symlink_to(ROOT / "examples")
    # A reader has one device and an optimising compiler, unlike the other tests.
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("JAX_", "XLA_"))}
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment |= {"JAX_PLATFORMS": "cpu", "PATH": path, "PYTHONPATH": str(ROOT), "PYTHONUTF8": "1"}
    done = subprocess.run(["sh", "-ec", commands], cwd=folder, env=environment, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    return done.stdout.replace(f"{folder}/", "")


def without_what_varies(commands, output):
    """Returns the lines of the output, less the numbers and the sampled texts that the secret noise can change."""
    if not commands.startswith("usertune "):
        return output.splitlines()
    if commands.startswith("usertune generate"):
        return ["TEXT"] if output.strip() else []
    if commands.startswith("usertune synthesize"):
        output = re.sub(r"^  .*", "TEXT", output, flags=re.MULTILINE)
    return [" ".join(NUMBER.sub("N", line).split()) for line in output.splitlines()]


def commands_in(script):
    """Returns the arguments of each `usertune` command in a shell script."""
    found = []
    for line in script.replace("\\\n", " ").splitlines():
        if not re.search(r"\busertune ", line):
            continue
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        commands = [[]]
        for word in lexer:
            if word in ("$", "&&", "||", ";", "|", ">", ">>", "&"):
                commands.append([])
            elif commands[-1] or not re.match(r"[A-Z_]+=", word):
                commands[-1].append(word)
        found += [words[1:] for words in commands if words and Path(words[0]).name == "usertune"]
    return found


def scripts_in(page):
    """Yields the page's shell blocks. Of a block that mixes commands with their output, it yields the commands."""
    for language, block in FENCED_BLOCK.findall(page.read_text(encoding="utf-8")):
        if language == "sh":
            yield block
        elif language == "console":
            yield from re.findall(r"^ *\$ .*", block.replace("\\\n", " "), re.MULTILINE)


def is_accepted(arguments):
    try:
        _parse(arguments)
    except SystemExit as stop:
        return stop.code == 0  # as after --help
    return True


@pytest.mark.slow
def test_the_tutorial_prints_what_it_shows(tmp_path):
    hub_folder("distilbert/distilgpt2", ["config.json"])
    transcript = ""
    for commands, shown in tutorial_steps():
        printed = run_in(tmp_path, commands)
        assert without_what_varies(commands, printed) == without_what_varies(commands, shown), printed
        transcript += printed
    assert "Verdict: improved." in transcript


def test_the_sample_file_is_the_same_every_time_and_replaces_nothing(tmp_path):
    run_in(tmp_path, "python examples/sample_messages.py a.csv && python examples/sample_messages.py new/b.csv")
    assert (tmp_path / "a.csv").read_text().startswith("customer,message\n")
    assert (tmp_path / "a.csv").read_bytes() == (tmp_path / "new/b.csv").read_bytes()
    (tmp_path / "mine.csv").write_text("mine")
    with pytest.raises(AssertionError, match="already exists"):
        run_in(tmp_path, "python examples/sample_messages.py mine.csv")
    assert (tmp_path / "mine.csv").read_text() == "mine"


def test_outputs_may_differ_in_their_numbers_but_not_in_their_words():
    shown = without_what_varies("usertune fit", "loss   3.21 ± 0.02\nVerdict: improved. δ = 1e-06")
    assert without_what_varies("usertune fit", "loss  13.4 ± 0.1\nVerdict: improved. δ = 9.9e-07") == shown
    assert without_what_varies("usertune fit", "loss   3.21 ± 0.02\nVerdict: unclear. δ = 1e-06") != shown


def test_commands_are_found_in_a_script_and_a_wrong_one_is_refused():
    script = 'A=1 usertune verify "a b" \\\n  --jsn && .venv/bin/usertune spent a > out  # usertune comment\nls'
    assert commands_in(script) == [["verify", "a b", "--jsn"], ["spent", "a"]]
    assert [is_accepted(arguments) for arguments in commands_in(script)] == [False, True]


def test_every_command_in_a_code_block_parses():
    commands = [(page, arguments) for page in PAGES for script in scripts_in(page) for arguments in commands_in(script)]
    assert len(commands) > 50
    assert [f"{page.name}: {shlex.join(words)}" for page, words in commands if not is_accepted(words)] == []


def test_every_command_in_a_sentence_exists_and_has_the_flags_given():
    """Such a command may be partial, or have placeholders, so it cannot be parsed as a whole."""
    helps = {name: parser.format_help() for name, parser in _parsers()[1].items()}
    flags = {name: set(re.findall(r"--[a-z-]+", text)) for name, text in helps.items()}
    mentions = [
        (page.name, name, rest)
        for page in PAGES
        for name, rest in re.findall(r"`usertune ([a-z]+)([^`]*)`", page.read_text(encoding="utf-8"))
    ]
    assert mentions
    wrong = [
        f"{page}: {name}{rest}"
        for page, name, rest in mentions
        if name not in flags or not flags[name].issuperset(re.findall(r"--[a-z-]+", rest))
    ]
    assert wrong == []
