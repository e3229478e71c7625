"""The manual's examples run, with a tiny model in place of the one that they name, and its links lead somewhere."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest

from engine.cli.flags import engine_options, server_options
from engine.cli.main import parse
from engine.cli.parsing.config_file import read_config_file
from support.checkpoints import write_checkpoint
from support.plugins import install
from support.servers import serve

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCED = re.compile(r"(?ms)^```(\w*)\n(.*?)^```")


def blocks(language):
    return [code for page in PAGES for kind, code in FENCED.findall(page.read_text()) if kind == language]


PLUGINS = [code for code in blocks("python") if "api_version" in code]
PROGRAMS = [code for code in blocks("python") if code not in PLUGINS]
LINES = [line for code in blocks("sh") for line in code.replace("\\\n", " ").splitlines()]
COMMANDS = [found[1] for line in LINES if (found := re.search(r"(?:^|-m |=\S+ )engine ([^>|]*)", line))]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("manual"), "Qwen3", max_position_embeddings=40_960)


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    """With the manual's plugins and its file of options."""
    folder = tmp_path_factory.mktemp("plugins")
    (environment, *_) = [install(folder, f"manual{index}", code) for index, code in enumerate(PLUGINS)]
    (folder / "serve.yaml").write_text(blocks("yaml")[0])
    flags = "--config", folder / "serve.yaml", "--device", "cpu", "--tool-call-parser", "tagged"
    flags += "--served-model-name", "qwen", "--override-generation-config.max_new_tokens", 8
    with serve(model, *flags, env=environment) as started:
        yield started


def at(server, code):
    return re.sub(r"(localhost|127\.0\.0\.1):8000", f"127.0.0.1:{server.http.base_url.port}", code)


def test_the_plugins_are_used(server):
    assert re.search(r"manual\d/gemm", server.log)
    assert "tool calls as tagged" in server.log
    assert "FAILED" not in server.log


@pytest.mark.parametrize("code", PROGRAMS, ids=range(len(PROGRAMS)))
def test_a_program_runs(code, server, model, monkeypatch, capsys):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    exec(re.sub(r'LLM\(\s*"[^"]+"', f'LLM({str(model)!r}, device="cpu"', at(server, code)), {})
    assert capsys.readouterr().out or "print(" not in code


def test_curl(server):
    (line,) = (line for line in LINES if line.startswith("curl "))
    assert '"choices"' in subprocess.check_output([*shlex.split(at(server, line)), "--noproxy", "*"], text=True)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_is_accepted(command):
    """Most name a model or a card that CI has not got."""
    module, arguments = parse(shlex.split(command, comments=True))
    assert callable(module.run)
    if hasattr(arguments, "model_argument"):
        assert engine_options(arguments).model
        server_options(arguments)


def test_each_file_of_options_is_accepted(tmp_path):
    for code in blocks("yaml"):
        (tmp_path / "serve.yaml").write_text(code)
        assert read_config_file(tmp_path / "serve.yaml")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", FENCED.sub("", page.read_text())):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], path
    assert page.parent == ROOT or f"(docs/{page.name})" in PAGES[0].read_text()
