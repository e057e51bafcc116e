"""A lab in a temporary folder, and an endpoint that follows a script."""

import contextlib
import csv
import hashlib
import io
import json
import os
import subprocess
import sys
import textwrap
import threading
import time
from collections.abc import Generator
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock

import psutil

from gatelab.console.cli.main import main

GATELAB = str(Path(sys.executable).with_name("gatelab"))
ROOT = Path(__file__).parent.parent
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"

MODE = """
[choices.mode]
question = "Which mode?"
options = { exact = "A fact", action = "A task", open = "Advice" }
"""
MODES = ["exact", "action", "open"]


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


class Lab:
    def __init__(self, root):
        self.root = root
        root.mkdir(exist_ok=True)

    def declare(self, *parts):
        self.write("lab.toml", "\n".join(map(textwrap.dedent, parts)))

    def write(self, name, text):
        (self.root / name).write_text(textwrap.dedent(text), encoding="utf-8")

    def edit(self, old, new, name="lab.toml"):
        text = (self.root / name).read_text()
        assert old in text
        (self.root / name).write_text(text.replace(old, new))

    def table(self, name, records):
        with (self.root / name).open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list(records[0]))
            writer.writeheader()
            writer.writerows(records)

    def __call__(self, *arguments, status=0, stdin=""):
        """Run a command in this process. Its jobs go through the real queue, in processes of their own."""
        out, err = io.StringIO(), io.StringIO()
        with (
            mock.patch("sys.argv", ["gatelab", "-C", str(self.root), *map(str, arguments)]),
            mock.patch(
                "sys.stdin", io.TextIOWrapper(io.BytesIO(stdin if isinstance(stdin, bytes) else stdin.encode()))
            ),
            contextlib.redirect_stdout(out),
            contextlib.redirect_stderr(err),
        ):
            try:
                main()
            except SystemExit as ended:
                result = Result(ended.code, out.getvalue(), err.getvalue())
        assert "Traceback" not in result.err, result.err
        assert status is None or result.status == status, result
        return result

    def refused(self, *arguments):
        return self(*arguments, status=2).err

    def card(self, gate="g"):
        result = self("gate", gate, "--json", status=None)
        assert result.status in (0, 1, 3), result
        return result.json

    def jobs(self):
        return self("jobs", "--json").json

    def start(self, *arguments, **options):
        command = [GATELAB, *map(str, arguments)]
        return subprocess.Popen(command, cwd=self.root, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options)

    def processes(self, module=""):
        """The processes that work in this lab's folder, all of which the test started."""
        return [
            process
            for process in psutil.process_iter(["cwd", "cmdline"])
            if process.info["cwd"] == str(self.root)
            and process.pid != os.getpid()
            and module in " ".join(process.info["cmdline"] or ())
        ]

    def kill(self, module=""):
        """All at one moment: none may act on another's death, or start one that is missed."""
        found = self.suspend(module)
        for process in found:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        return len(found)

    def suspend(self, module=""):
        found = set()
        while new := set(self.processes(module)) - found:
            found |= new
            for process in new:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.suspend()
        return found

    @contextlib.contextmanager
    def at_a_standstill(self):
        """For changing its folder whole, which its processes would otherwise write to meanwhile."""
        suspended = self.suspend()
        try:
            yield
        finally:
            for process in suspended:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.resume()

    def move(self, name="moved"):
        self.root = self.root.rename(self.root.with_name(name))

    def stored_bytes(self):
        paths = [*(self.root / ".gatelab").rglob("*"), self.root / "gates.lock"]
        return b"".join(path.read_bytes() for path in paths if path.is_file())


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return value


def completion(content, finish="stop", **choice):
    return {
        "choices": [{"message": {"content": content}, "finish_reason": finish, **choice}],
        "usage": {"prompt_tokens": 100, "completion_tokens": 10},
    }


def event_stream(chunks, usage, pause=0.0, before=0.0):
    """A response that the endpoint sends a chunk at a time. Each chunk is a delta, or its content."""

    def events():
        yield {"choices": [{"delta": {"role": "assistant"}}]}
        start = time.perf_counter() + before
        for number, chunk in enumerate(chunks):
            time.sleep(max(start + number * pause - time.perf_counter(), 0))
            yield {"choices": [{"delta": chunk if isinstance(chunk, dict) else {"content": chunk}}]}
        yield {"choices": [{"delta": {}, "finish_reason": "length"}]}
        yield {"choices": [], "usage": usage}

    return 200, (f": ping\n\ndata: {json.dumps(event)}\n\n".encode() for event in events()), {"Connection": "close"}


def last_text(body):
    return body["messages"][-1]["content"]


class Endpoint:
    """`script` takes a request's body, and returns text, a completion, or (status, body, headers)."""

    def __init__(self):
        self.script = lambda body: "exact"
        self.requests, self.keys, self.connections = [], [], 0
        endpoint = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                endpoint.requests.append(body)
                endpoint.keys.append(self.headers.get("Authorization"))
                reply = endpoint.script(body)
                reply = completion(reply) if isinstance(reply, str) else reply
                status, payload, headers = reply if isinstance(reply, tuple) else (200, reply, {})
                if isinstance(payload, Generator):
                    headers = {"Content-Type": "text/event-stream", **headers}
                else:
                    payload = [payload if isinstance(payload, bytes) else json.dumps(payload).encode()]
                    headers = {"Content-Length": len(payload[0]), **headers}
                self.send_response(status)
                for name, value in headers.items():
                    self.send_header(name, str(value))
                self.end_headers()
                for part in payload:
                    self.wfile.write(part)

            def log_message(self, *arguments):
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 128

            def verify_request(self, request, client_address):
                endpoint.connections += 1
                return True

            def handle_error(self, request, client_address):
                if not isinstance(sys.exception(), OSError | json.JSONDecodeError):  # a killed client
                    super().handle_error(request, client_address)

        self._server = Server(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}/v1"
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()

    def model(self, name="hosted", extra=""):
        return f'[models.{name}]\nbackend = "openai"\nurl = "{self.url}"\nname = "{name}"\n{extra}\n'

    def close(self):
        self._server.shutdown()
        self._server.server_close()


def gate(candidates, criteria, control=None, suites=("s",), extra=""):
    lines = [f"candidates = {json.dumps(candidates)}", f"criteria = {json.dumps(criteria)}"]
    lines += [f"suites = {json.dumps(list(suites))}", f'control = "{control}"' if control else "", extra]
    return "[gates.g]\n" + "\n".join(lines) + "\n"


def recorded(*names):
    return "".join(f'[candidates.{name}]\nkind = "recorded"\ncolumn = "{name}"\n' for name in names)


def choice_suite(data="rows", name="s", extra=""):
    return f'[suites.{name}]\nkind = "choice"\ndata = "{data}"\nchoice = "mode"\n{extra}\n'


ROWS = '[data.rows]\npath = "rows.csv"\n'
KEYED = '[suites.s]\nkind = "keyed"\ndata = "rows"\n'


def probes(lab, count, *parts):
    """A keyed lab whose right answer to each row is the row itself."""
    lab.table("rows.csv", [{"input": f"probe {n}", "target": f"probe {n}"} for n in range(count)])
    lab.declare(ROWS, KEYED, *parts)


def unlike(number):
    """A text that resembles no other number's."""
    return " ".join(hashlib.sha256(f"{number} {part}".encode()).hexdigest()[:6] for part in range(3))
