"""The manual's links resolve, its commands parse, its examples run, and cli.md is current."""

import re
import runpy
import subprocess
from pathlib import Path

import pytest

from support.harness import (
    RANGELINE,
    build_environment,
    create_client,
    create_settings,
    run_process,
)
from support.manual import (
    ExampleRunner,
    extract_code_blocks,
    extract_commands,
    parse_command,
    write_example_data,
)

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
# The commands on these pages take hours, or are themselves the tests and benchmarks.
PARSE_ONLY_PAGES = {"CHANGELOG.md", "benchmarks.md", "contributing.md", "design.md", "results.md"}
TUTORIAL = ROOT / "docs/tutorial.md"


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in list_anchors(target), anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_source_paths_exist(page):
    top_level = "benchmarks|costmodel|deploy|protos|services|shared|tests|training"
    paths = re.findall(rf"[` ]((?:{top_level})/[\w./-]*(?:/|\.\w+))[` ]", page.read_text("utf-8"))
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_cli_reference_is_current():
    generator = runpy.run_path(ROOT / "docs/generate_cli.py")
    committed_page = generator["PAGE_PATH"].read_text("utf-8")
    assert committed_page == generator["render_page"](), "run python docs/generate_cli.py"


def test_documented_commands_parse():
    commands = [
        arguments
        for page in PAGES
        for arguments in extract_commands("".join(extract_code_blocks(page, "sh")))
    ]
    assert len(commands) > 30
    for arguments in commands:
        parse_command(arguments)


@pytest.fixture(scope="module")
def stack_settings(tmp_path_factory):
    """Run one `rangeline up` for all pages, and export its settings to this process."""
    settings = create_settings(tmp_path_factory.mktemp("manual"))
    with (
        run_process([*RANGELINE, "up"], settings, stdout=subprocess.PIPE, text=True) as launcher,
        pytest.MonkeyPatch.context() as patch,
    ):
        write_example_data(settings)
        for name, value in build_environment(settings).items():
            patch.setenv(name, value)
        assert any("is up" in line for line in launcher.stdout)
        yield settings


@pytest.mark.parametrize(
    "page",
    [TUTORIAL, *(page for page in PAGES if page.name not in PARSE_ONLY_PAGES and page != TUTORIAL)],
    ids=lambda page: page.name,
)
def test_examples_run(stack_settings, page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with create_client(stack_settings) as client:
        # The tutorial must create every model that it uses.
        runner = ExampleRunner(stack_settings, client, creates_missing_models=page != TUTORIAL)
        assert runner.run_page(page) or not extract_code_blocks(page, "sh|python|toml")
        for job in client.jobs.list():
            client.jobs.wait(job.id)
