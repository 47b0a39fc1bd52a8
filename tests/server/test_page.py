"""The page at `/`, in headless Chromium. It skips without one."""

import asyncio
import json
import shutil
import subprocess

import aiohttp
import pytest

from tests.support.scripted import PLAIN
from tests.support.servers import wait_for

QUESTION = f"<b>bold</b><img src=x> {PLAIN}"
VISIT = """(async (question) => {
  const texts = (selector) => [...document.querySelectorAll(selector)].map((x) => x.textContent);
  const until = async (test) => { while (!test()) await new Promise((go) => setTimeout(go, 20)); };
  const hasNumber = (text) => /[0-9]/.test(text);
  await until(() => texts("#state")[0].startsWith("Ready"));
  document.getElementById("prompt").value = question;
  document.getElementById("send").click();
  await until(() => texts("#send")[0] === "Send" && texts("#charts output").every(hasNumber));
  const tags = [...document.querySelectorAll("#log *")].map((x) => x.tagName);
  const urls = performance.getEntriesByType("resource").map((x) => x.name);
  return { lines: texts("#log p"), tags, urls, charts: texts("#charts output") };
})"""


@pytest.fixture
def browser(tmp_path):
    """The address of its debugging port."""
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs chromium")
    flags = ["--headless", "--no-sandbox", "--no-proxy-server", "--disable-background-networking"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-dev-shm-usage"]
    flags += ["--remote-debugging-port=0", f"--user-data-dir={tmp_path}", "about:blank"]
    with subprocess.Popen([program, *flags], stderr=subprocess.DEVNULL) as process:
        try:
            note = tmp_path / "DevToolsActivePort"
            port = wait_for(lambda: note.exists() and note.read_text().split(), seconds=60)[0]
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


async def visit(browser, url):
    async with asyncio.timeout(60), aiohttp.ClientSession() as session:
        tab = await (await session.put(f"{browser}/json/new")).json()
        async with session.ws_connect(tab["webSocketDebuggerUrl"]) as socket:

            async def call(method, until=None, **params):
                await socket.send_json({"id": 1, "method": method, "params": params})
                while (reply := await socket.receive_json()).get("method") != until:
                    pass
                return reply

            await call("Page.enable")
            await call("Page.navigate", until="Page.loadEventFired", url=url)
            script = f"{VISIT}({json.dumps(QUESTION)})"
            reply = await call(
                "Runtime.evaluate", expression=script, awaitPromise=True, returnByValue=True
            )
    assert "exceptionDetails" not in reply["result"], reply
    return reply["result"]["result"]["value"]


def test_charts_fill_and_chat_stays_text(browser, scripted_server):
    seen = asyncio.run(visit(browser, scripted_server.url))
    assert seen["lines"] == [QUESTION, "Hello there, Zürich"]
    assert seen["tags"] == ["P", "P"]
    assert len(seen["charts"]) == 6
    assert {url.startswith(f"{scripted_server.url}/") for url in seen["urls"]} == {True}
