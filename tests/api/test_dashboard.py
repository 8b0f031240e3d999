"""The dashboard in Chromium."""

import json
import re
import subprocess

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

from captiond_core.schemas.options import Options
from tests.support.browser import launch_chromium, sign_in
from tests.support.sample_images import make_noise_image
from tests.support.service import CAPTIOND_PATH, Service, build_environment, wait_until

pytestmark = pytest.mark.heavy

MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script>"
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def dashboard_service(tmp_path_factory, cache_dir):
    directory = tmp_path_factory.mktemp("dashboard")
    source_directory = directory / "photos"
    source_directory.mkdir()
    (source_directory / "a.png").write_bytes(make_noise_image("scheduled"))
    with Service(
        directory, cache_dir=cache_dir, folder_roots=source_directory, max_image_bytes=2**20
    ) as service:
        yield service
        assert "Traceback" not in service.read_log()


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as chromium:
        yield chromium


@pytest.fixture
def page(browser, dashboard_service):
    """A page that fails the test on an uncaught exception or a CSP violation."""
    errors = []

    def record_csp_violation(message):
        if "Security Policy" in message.text:
            errors.append(message.text)

    with browser.new_context(base_url=dashboard_service.url) as context:
        context.grant_permissions(["clipboard-read", "clipboard-write"])
        new_page = context.new_page()
        new_page.on("pageerror", errors.append)
        new_page.on("console", record_csp_violation)
        new_page.on("dialog", lambda dialog: dialog.accept())
        yield new_page
    assert errors == []


@pytest.fixture
def client(dashboard_service, page, request):
    """A client for a new owner. `page` is signed in as that owner."""
    with dashboard_service.create_client(request.node.originalname[:60]) as owner_client:
        page.goto("/")
        sign_in(page, dashboard_service.create_key(request.node.originalname[:60]))
        yield owner_client


def get_button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def test_sign_in_redirects_to_requested_page(dashboard_service, page):
    page.goto("/results?q=cat")
    page.get_by_label("API key").fill("invalid")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("unknown")
    sign_in(page, dashboard_service.key)
    expect(page.get_by_label("Search captions")).to_have_value("cat")
    assert page.evaluate("document.cookie") == ""
    get_button(page, "Sign out").click()
    expect(page.get_by_label("API key")).to_be_visible()


def test_try_page_shows_captions_and_error_messages_for_files_and_urls(
    client, page, photos, origin
):
    files = {
        '"cat".jpg': photos["cat"],
        "a.jpg": b"",
        "b.jpg": b"<html>",
        "c.jpg": photos["cat"][:999],
    }
    files["d.jpg"] = photos["cat"] + bytes(2**20)
    page.goto("/try")
    page.locator("input[type=file]").set_input_files(
        [
            {"name": name, "mimeType": "image/jpeg", "buffer": content}
            for name, content in files.items()
        ]
    )
    expected_texts = [
        "cat",
        "The file is empty.",
        "an HTML page",
        "corrupt or truncated",
        "larger than",
    ]
    expect(page.locator(".model-result .caption")).to_contain_text(expected_texts)
    expect(page.locator(".model-result small").first).to_have_text(re.compile(r"SmolVLM.* \d+ ms"))
    get_button(page, "Copy as <img alt>").click()
    clipboard_text = page.evaluate("navigator.clipboard.readText()")
    assert re.fullmatch(r'<img src="&#34;cat&#34;.jpg" alt="[^"]*cat[^"]*">', clipboard_text)

    page.get_by_label("Image URLs").fill(
        f"{origin.add_route(photos['coffee'])} {origin.add_route(404)}"
    )
    page.keyboard.press("Enter")
    expect(page.locator(".model-result .caption")).to_contain_text(
        ["coffee", "404", *expected_texts]
    )
    page.evaluate(
        """(bytes) => {
            const clipboardData = new DataTransfer();
            clipboardData.items.add(new File([new Uint8Array(bytes)], "pasted.jpg"));
            document.dispatchEvent(new ClipboardEvent("paste", { clipboardData }));
        }""",
        list(photos["woman"]),
    )
    expect(page.locator(".model-result .caption").first).to_contain_text("woman")


def test_try_page_shows_model_results_in_adjacent_columns(
    dashboard_service, client, page, photos, tiny_model
):
    command = [CAPTIOND_PATH, "worker", "--role", "model", "--model", tiny_model]
    with subprocess.Popen(command, env=build_environment(**dashboard_service.settings)) as worker:
        try:
            wait_until(lambda: [model.status for model in client.models()] == ["ready"] * 2)
            page.goto("/try")
            page.get_by_label(tiny_model.name).check()
            image_file = {"name": "a.jpg", "mimeType": "image/jpeg", "buffer": photos["cat"]}
            page.locator("input[type=file]").set_input_files(image_file)
            expected_summaries = [
                re.compile(rf"{name}.* \d+ ms") for name in (tiny_model.name, "SmolVLM")
            ]
            expect(page.locator(".model-result small")).to_have_text(expected_summaries)
        finally:
            worker.terminate()
    left_box, right_box = (
        model_result.bounding_box() for model_result in page.locator(".model-result").all()
    )
    assert left_box["y"] == right_box["y"]
    assert left_box["x"] < right_box["x"]


def test_search_filters_persist_in_url_and_apply_to_export(client, page, photos):
    client.wait(client.submit([photos["cat"], photos["coffee"], b"x"]).id)
    page.goto("/results")
    expect(page.locator("ul.grid li")).to_have_count(3)
    page.get_by_label("Search captions").fill("cats")
    page.get_by_text("Filters").click()
    page.get_by_label("Status").select_option("Captioned")
    get_button(page, "Search").click()
    page.get_by_role("link", name="Rows").click()

    expect(page).to_have_url(re.compile(r"/results\?q=cats&status=succeeded&view=rows$"))
    expect(page.locator("tbody tr")).to_contain_text(["cat"])
    expect(page.locator("tbody img")).to_have_js_property("naturalWidth", 192)
    with page.expect_download() as download:
        page.get_by_role("link", name="Export JSON Lines").click()
    assert "cat" in json.loads(download.value.path().read_text())["caption"]


def test_keyboard_shortcuts_skip_correct_and_accept_captions(client, page, photos):
    job = client.wait(client.submit([photos[subject] for subject in ("cat", "coffee", "woman")]).id)
    skipped_item, corrected_item, accepted_item = sorted(
        client.items(job.id), key=lambda item: item.confidence
    )
    page.goto("/review")
    caption_input = page.get_by_label("Caption")
    expect(caption_input).to_have_value(skipped_item.caption)
    page.keyboard.press("s")
    expect(caption_input).to_have_value(corrected_item.caption)
    page.keyboard.press("e")
    page.keyboard.type(" As seen.\n")
    expect(caption_input).to_have_value(accepted_item.caption)
    page.keyboard.press("a")
    expect(page.get_by_text("No more captions to review")).to_be_visible()

    assert {item.caption: item.model_caption for item in client.items(job.id)} == {
        skipped_item.caption: None,
        f"{corrected_item.caption} As seen.": corrected_item.caption,
        accepted_item.caption: accepted_item.caption,
    }


def test_review_keeps_newer_correction_and_job_deletion_asks_for_confirmation(client, page, photos):
    job = client.wait(client.submit([photos["cat"]]).id)
    page.goto("/review")
    expect(page.get_by_label("Caption")).not_to_be_empty()
    client.correct(f"{job.id}.0", "Felix.")
    get_button(page, "Accept A").click()
    expect(page.get_by_role("alert")).to_contain_text("Felix.")
    expect(page.get_by_label("Caption")).to_have_value("Felix.")
    assert next(client.items(job.id)).caption == "Felix."

    dialog_messages = []
    page.on("dialog", lambda dialog: dialog_messages.append(dialog.message))
    page.goto(f"/jobs/{job.id}")
    get_button(page, "Delete").click()
    page.wait_for_url("**/jobs")
    assert "1 correction." in dialog_messages[-1]
    assert list(client.jobs()) == []


def test_job_page_retries_items_redelivers_webhook_and_deletes_job(client, page, origin):
    webhook_url = origin.add_route(200)
    job = client.wait(
        client.submit([origin.add_route(404, make_noise_image("late"))], webhook_url=webhook_url).id
    )
    page.goto("/jobs")
    page.get_by_role("link", name="1 image").click()
    expect(page.get_by_text("404 Not Found")).to_be_visible()
    get_button(page, "Retry failed").click()
    expect(page.get_by_text("1 of 1 captioned")).to_be_visible()
    expect(page.get_by_text("HTTP 200.")).to_have_count(2)
    get_button(page, "Redeliver").first.click()
    wait_until(lambda: len(origin.get_requests(webhook_url)) == 3)
    get_button(page, "Delete").click()
    expect(page.get_by_text("No jobs")).to_be_visible()
    assert job.id not in [listed_job.id for listed_job in client.jobs()]


def test_markup_in_caption_file_name_or_search_is_escaped(client, page, tmp_path):
    file_name = MARKUP.partition("<script>")[0]
    path = tmp_path / file_name
    path.write_bytes(make_noise_image("markup"))
    job = client.wait(
        client.submit([path, {"url": f"javascript:{MARKUP}", "custom_id": MARKUP}]).id
    )
    client.correct(f"{job.id}.0", f"</textarea>{MARKUP}")
    review_url = f"/review?item={job.id}.0"
    for url in (
        "/results",
        f'/results?view=rows&q=">{file_name}',
        f"/jobs/{job.id}",
        review_url,
        "/try",
    ):
        page.goto(url)
        if url == "/try":
            page.locator("input[type=file]").set_input_files(path)
        expect(page.locator("main")).to_contain_text(f"</textarea>{MARKUP}")
        expect(page.locator("main")).to_contain_text(file_name)
        assert page.locator("main script, [onerror], [href^=javascript]").count() == 0


def test_admin_creates_and_revokes_key_and_adds_and_runs_schedule(dashboard_service, page):
    page.goto("/keys")
    sign_in(page, dashboard_service.key)
    page.get_by_label("Owner", exact=True).fill("new-owner")
    get_button(page, "Create key").click()
    expect(page.locator("output")).to_contain_text("cpd_")
    headers = {"Authorization": f"Bearer {page.locator('output').inner_text()}"}
    assert dashboard_service.http.get("/v1/jobs", headers=headers).status_code == 200
    key_row = page.get_by_role("listitem").filter(has_text="new-owner")
    key_row.get_by_role("button", name="Revoke").click()
    expect(key_row).to_contain_text("Revoked")
    assert dashboard_service.http.get("/v1/jobs", headers=headers).status_code == 401

    page.goto("/schedules")
    page.get_by_label("Directory or bucket").fill("/elsewhere")
    get_button(page, "Add").click()
    expect(page.get_by_role("alert")).to_contain_text("outside CAPTIOND_FOLDER_ROOTS")
    page.get_by_label("Directory or bucket").fill(str(dashboard_service.settings["folder_roots"]))
    get_button(page, "Add").click()
    get_button(page, "Run now").click()
    expect(page.get_by_text("1 of 1 captioned")).to_be_visible()


@pytest.mark.parametrize(("scheme", "width"), [("light", 1280), ("dark", 360)])
def test_every_page_is_accessible_and_fits_viewport(dashboard_service, page, origin, scheme, width):
    job, _ = dashboard_service.run_job(
        [make_noise_image("accessible"), "x" * 300], webhook_url=origin.add_route(200)
    )
    page.emulate_media(color_scheme=scheme)
    page.set_viewport_size({"width": width, "height": 800})
    page.goto("/")
    sign_in(page, dashboard_service.key)
    paths = "sign-in results results?view=rows review jobs webhooks schedules keys try jobs/none"
    for path in ["", f"jobs/{job.id}", *paths.split()]:
        page.goto(f"/{path}")
        assert [violation["id"] for violation in Axe().run(page).response["violations"]] == [], path
        assert page.evaluate("document.documentElement.scrollWidth") <= width, path


def test_try_page_sends_options_and_shows_candidates_and_trace(client, page, photos):
    page.goto("/try")
    page.get_by_text("Options", exact=True).click()
    field_names = page.locator("#options [name]").evaluate_all(
        "inputs => inputs.map(input => input.name)"
    )
    assert field_names == [name for name in Options.model_fields if name != "model"]
    cat_file = {"name": "cat.jpg", "mimeType": "image/jpeg", "buffer": photos["cat"]}

    page.locator("[name=language]").fill("German")
    page.locator("[type=file]").set_input_files(cat_file)
    expect(page.locator(".model-result .error")).to_contain_text("supports only English")

    page.locator("[name=language]").clear()
    page.locator("[name=prompt]").fill("What color are its eyes?")
    page.locator("[name=candidates]").fill("2")
    page.locator("[name=trace]").select_option("yes")
    page.locator("[type=file]").set_input_files(cat_file)
    model_result = page.locator(".model-result").first
    expect(model_result.locator(".caption")).to_contain_text("green", ignore_case=True)
    expect(model_result.get_by_role("listitem")).to_have_count(2)
    expect(model_result.get_by_role("table")).to_contain_text("%")
    assert not [
        violation
        for violation in Axe().run(page).response["violations"]
        if violation["impact"] in {"serious", "critical"}
    ]
