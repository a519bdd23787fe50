"""Weir runs when it is installed outside the checkout, with only what it declares and ships."""

import re
import signal
import subprocess
import sys
from urllib.parse import urljoin

import pytest

from tests.harness import ROOT, Program, chat, free_port, require_program

pytestmark = [pytest.mark.installs, pytest.mark.timeout(600)]


def run(*command, cwd):
    subprocess.run([str(word) for word in command], cwd=cwd, check=True)


def wheel():
    """The one that `make installs` has built."""
    [built] = (ROOT / "build/dist").glob("*.whl")
    return built, "(compiled)"


def git_url_with_no_compiler():
    require_program("git", "apt-get install git")
    return f"git+{ROOT.as_uri()}", "(not compiled)"


@pytest.fixture(scope="module", params=[wheel, git_url_with_no_compiler])
def weir(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("install")
    source, kind = request.param()
    run(sys.executable, "-m", "venv", "venv", cwd=directory)
    pip = ["env", "CC=no-such-compiler", "PYTHONPATH=", directory / "venv/bin/pip"]
    run(*pip, "install", "--quiet", "--no-compile", source, cwd=directory)
    weir = directory / "venv/bin/weir"
    assert kind in subprocess.check_output([weir, "--version"], env={}, text=True)
    return weir


@pytest.mark.parametrize("command", ["demo", "serve"])
async def test_the_installed_command_serves_answers_and_its_dashboard(
    weir, command, start_replica, cleanup, http, tmp_path
):
    listen, admin = (f"127.0.0.1:{free_port()}" for _ in range(2))
    arguments = [weir, command, "--listen", listen, "--admin-listen", admin]
    if command == "serve":
        arguments += ["--backend", (await start_replica()).url]
    program = Program(arguments, tmp_path / "log", env={"PYTHONPATH": ""})
    cleanup.push_async_callback(program.kill)
    await program.spawn()
    await program.wait_for_http(f"http://{listen}/ready")

    reply = await http.post(f"http://{listen}/v1/chat/completions", json=chat())
    assert reply.json()["choices"][0]["message"]["content"] == " one two three four"
    page = await http.get(f"http://{admin}/")
    assets = re.findall(r'(?:src|href)="([^"]+\.(?:js|css))"', page.text)
    assert assets
    for asset in assets:
        assert (await http.get(urljoin(str(page.url), asset))).status_code == 200

    program.send_signal(signal.SIGTERM)
    assert await program.wait() == 0, program.output()
