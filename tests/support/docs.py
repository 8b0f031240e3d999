"""Extracts the docs' examples and runs them verbatim."""

import os
import re
import subprocess

from tests.support.service import CAPTIOND_PATH, ROOT, build_environment

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def extract_code_blocks(text, language_pattern=r"\w*"):
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", text, re.M | re.S)
    return [code for language, code in blocks if re.fullmatch(language_pattern, language)]


def extract_section_examples(page_name, heading):
    """Return the code blocks between `heading` and the next heading."""
    text = (ROOT / "docs" / page_name).read_text()
    section = re.search(rf"^#{{2,}} {re.escape(heading)}\n(.*?)(?=^#{{2,}} |\Z)", text, re.M | re.S)
    return extract_code_blocks(section[1])


def extract_commands(page_path):
    """Return each line of the page's shell examples."""
    return (
        "".join(extract_code_blocks(page_path.read_text(), "sh")).replace("\\\n", "").splitlines()
    )


def run_shell(script, service, cwd, *, tool_directories=(), **variables):
    """Run `script` with the service's settings and `captiond` on PATH, and return stdout."""
    env = build_environment(**service.settings) | variables
    env["PATH"] = os.pathsep.join(
        [*map(str, [CAPTIOND_PATH.parent, *tool_directories]), env["PATH"]]
    )
    process = subprocess.run(
        ["bash", "-euc", script], env=env, cwd=cwd, capture_output=True, text=True
    )
    assert process.returncode == 0, f"{script}\n{process.stdout}{process.stderr}"
    return process.stdout
