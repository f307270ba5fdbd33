"""Headless Chromium, driven over its debugging pipe."""

import base64
import contextlib
import json
import os
import signal
import subprocess
import tempfile

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--remote-debugging-pipe",
]


class Page:
    def __init__(self, process):
        self.process = process
        self.pending = b""
        self.events = []
        self.session = {}
        self.sent = 0
        target = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Runtime", "Log", "Network"):
            self.call(f"{domain}.enable")

    def receive(self):
        while b"\0" not in self.pending:
            chunk = self.process.stdout.read1()
            assert chunk, "Chromium exited"
            self.pending += chunk
        message, self.pending = self.pending.split(b"\0", 1)
        self.events.append(json.loads(message))
        return self.events[-1]

    def call(self, method, **params):
        self.sent += 1
        request = {"id": self.sent, "method": method, "params": params, **self.session}
        self.process.stdin.write(json.dumps(request).encode() + b"\0")
        self.process.stdin.flush()
        while (reply := self.receive()).get("id") != self.sent:
            pass
        assert "error" not in reply, reply
        return reply["result"]

    def seen(self, *methods):
        return [event["params"] for event in self.events if event.get("method") in methods]

    def open(self, address, width=1280, height=900, scheme="light"):
        """Loads a file or a URL as a new document, as when a reader follows a link in a message."""
        self.call(
            "Emulation.setDeviceMetricsOverride",
            width=width,
            height=height,
            deviceScaleFactor=1,
            mobile=False,
        )
        self.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
        self.load("Page.navigate", url="about:blank")
        self.events.clear()
        self.load("Page.navigate", url=address if isinstance(address, str) else address.as_uri())

    def load(self, method, **params):
        """Calls a method that loads a document, and waits until that is painted."""
        loads = len(self.seen("Page.loadEventFired"))
        self.call(method, **params)
        while len(self.seen("Page.loadEventFired")) == loads:
            self.receive()
        self.settle()

    def reload(self):
        self.load("Page.reload")

    def follow(self, selector):
        """Clicks a link to another document."""
        self.load("Runtime.evaluate", expression=f"document.querySelector({json.dumps(selector)}).click()")

    def back(self):
        """Goes back one step within the document."""
        self.evaluate("new Promise(done => { addEventListener('popstate', () => done()); history.back(); })")
        self.settle()

    def evaluate(self, expression):
        result = self.call(
            "Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True, userGesture=True
        )
        assert "exceptionDetails" not in result, result
        return result["result"].get("value")

    def settle(self):
        """Wait for the next paint."""
        self.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")

    def texts(self, selector):
        return self.evaluate(
            f"[...document.querySelectorAll({json.dumps(selector)})].map(node => node.textContent)"
        )

    def click(self, selector):
        self.evaluate(f"document.querySelector({json.dumps(selector)}).click()")
        self.settle()

    def press(self, key, text):
        self.call("Input.dispatchKeyEvent", type="keyDown", key=key, text=text)
        self.call("Input.dispatchKeyEvent", type="keyUp", key=key)
        self.settle()

    def screenshot(self):
        return base64.b64decode(self.call("Page.captureScreenshot")["data"])


@contextlib.contextmanager
def chromium(program):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        flags = [*FLAGS, f"--user-data-dir={profile}", *(["--no-sandbox"] if os.geteuid() == 0 else [])]
        # Chromium reads descriptor 3 and writes descriptor 4.
        command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", program, *flags]
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, process_group=0
        ) as process:
            try:
                yield Page(process)
            finally:
                os.killpg(process.pid, signal.SIGKILL)
