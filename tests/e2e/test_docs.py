"""Examples in the docs. Backups, TLS, the webhook receiver and model tools are tested elsewhere."""

import json
import re
import shlex

import pytest
from typer.main import get_command

from captiond.main import app
from captiond_core.settings import ENV_PREFIX, Settings
from tests.support.docs import PAGES, extract_code_blocks, extract_commands, run_shell
from tests.support.sample_images import make_noise_image
from tests.support.service import ROOT, run_command, wait_until

EXECUTED_PAGES = ["README", "api", "bulk", "cli", "client", "corrections", "dashboard", "evaluate"]
EXECUTED_PAGES += ["options", "schedules", "webhooks"]
# These examples need the Hugging Face Hub, a bucket, a workbook or the webhook receiver.
SKIPPED_EXAMPLE_PATTERN = re.compile(r"HuggingFaceTB|s3://|\.xlsx|receiver|:9000")


@pytest.mark.parametrize("flags", [["--help"], []])
def test_help_lists_every_command(flags):
    assert set(re.findall(r"^  ([a-z]+)  ", run_command(*flags).stdout, re.M)) == set(
        get_command(app).commands
    )


def get_page_name(page):
    return page.stem


@pytest.mark.parametrize("page", PAGES, ids=get_page_name)
def test_documented_commands_flags_settings_and_links_exist(page):
    text = page.read_text()
    for line in [*extract_commands(page), *re.findall(r"`(captiond [^`]+)`", text)]:
        if match := re.search(r"(?:^|bin/|api )captiond ([a-z].*)", line):
            command = get_command(app)
            arguments = shlex.split(match[1], comments=True)
            while arguments and hasattr(command, "commands") and not arguments[0].startswith("-"):
                command = command.commands[arguments.pop(0)]
            flags = {flag for option in command.params for flag in option.opts} | {"--help"}
            assert {argument for argument in arguments if argument.startswith("--")} <= flags, line

    assert {*re.findall(rf"{ENV_PREFIX}([A-Z_]+)", text)} <= {
        *map(str.upper, Settings.model_fields)
    }

    for link_path, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target_path = page.parent / (link_path or page.name)
        assert target_path.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target_path.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


@pytest.mark.heavy
@pytest.mark.parametrize(
    "page", [page for page in PAGES if page.stem in EXECUTED_PAGES], ids=get_page_name
)
def test_documented_examples_run(page, create_service, tiny_model, origin, tmp_path):
    service = create_service(model=tiny_model, folder_roots=tmp_path / "photos").start()
    for name in ("a.jpg", "b.heic", "receipt.png", "room.jpg"):
        origin.add_route(make_noise_image(name), path=f"/{name}")
        (tmp_path / name).write_bytes(make_noise_image(name))
    for directory in ("Pictures", "dataset", "photos", "shop"):
        (tmp_path / directory).mkdir()
        (tmp_path / directory / "a.jpg").write_bytes(make_noise_image(directory))
    for name in ("captions.json", "external.json"):
        (tmp_path / name).write_text(json.dumps({"a.jpg": "A square."}))
    job, [item] = service.run_job([make_noise_image(0)], webhook_url=origin.add_route(200))
    [delivery] = wait_until(lambda: list(service.client.webhooks.deliveries()))
    substitutions = {
        "http://127.0.0.1:8000": service.url,
        "https://example.com": origin.url,
        ".venv/bin/": "",
        "curl ": "curl --fail-with-body --silent --noproxy '*' ",
        " /photos": f" {tmp_path}/photos",
        '"/photos': f'"{tmp_path}/photos',
        "JOB_ID": job.id,
        "ITEM_ID": item.id,
        "evt_…": delivery.id,
        "key_0123456789ab": service.create_key("spare"),
    }

    def substitute_placeholders(text):
        return re.sub(
            "|".join(map(re.escape, substitutions)), lambda match: substitutions[match[0]], text
        )

    scripts = [
        substitute_placeholders(line)
        for line in extract_commands(page)
        if re.match(r"curl|(\.venv/bin/)?captiond", line)
        and not SKIPPED_EXAMPLE_PATTERN.search(line)
    ]
    for program in extract_code_blocks(page.read_text(), "python"):
        if "Client()" in program:
            scripts.append(f"python -c {shlex.quote(substitute_placeholders(program))}")
    for body in extract_code_blocks(page.read_text(), "json"):
        if '"images"' in body:
            service.http.post("/v1/jobs", content=substitute_placeholders(body)).raise_for_status()
    outputs = [
        run_shell(script, service, tmp_path, HOME=str(tmp_path), KEY=service.key)
        for script in scripts
    ]
    assert any(outputs)
    assert "Traceback" not in service.read_log()


def test_readme_links_every_page_and_configuration_lists_every_setting():
    assert all(f"(docs/{page.name})" in PAGES[0].read_text() for page in PAGES[1:])
    configuration_page = (ROOT / "docs/configuration.md").read_text()
    assert all(
        f"`{ENV_PREFIX}{name.upper()}`" in configuration_page for name in Settings.model_fields
    )
