"""Cleans a messy spreadsheet as an agent might: try two ways at once, wait, and undo a mistake.

export WARREN_URL=http://127.0.0.1:7420
export WARREN_API_KEY=$(sudo cat /var/lib/warren/admin.key)
python3 examples/clean_spreadsheet.py
"""

import json
import os
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import Request, urlopen

LOAD = """
import csv, re
rows = [tuple(row.values()) for row in csv.DictReader(open("expenses.csv"))]

def well_formed(rows):
    pattern = r"\\d{4}-\\d\\d-\\d\\d,[a-z]+,\\d+\\.\\d\\d"
    return [row for row in dict.fromkeys(rows) if re.fullmatch(pattern, ",".join(row))]
"""

DROP = "rows = well_formed(rows)"

REPAIR = """
def repair(date, team, amount):
    digits = re.sub(r"[^\\d.]", "", amount)
    date = "-".join(reversed(date.split("/")))
    return date, team.strip().lower(), digits and f"{float(digits):.2f}"

rows = well_formed(repair(*row) for row in rows)
"""

SUMMARY = 'print(f"{len(rows)} rows, totalling {sum(float(row[2]) for row in rows):.2f}")'

SAVE = """
with open("clean.csv", "w") as file:
    csv.writer(file).writerows([("date", "team", "amount"), *rows])
"""


def main() -> None:
    with ExitStack() as cleanup:
        original = Sandbox.create(memory_mib=512)
        cleanup.callback(original.delete)
        original.write("expenses.csv", Path(__file__).with_name("expenses.csv").read_bytes())
        original.start_python()
        original.python(LOAD)
        print(f"Loaded {original.count_rows()} rows.")
        original.operate("checkpoints", name="loaded")

        # Each fork has the same Python process, with the rows already in its memory.
        dropper, repairer = original.fork(count=2)
        cleanup.callback(dropper.delete)
        cleanup.callback(repairer.delete)
        dropper.python(DROP)
        repairer.python(REPAIR)
        print(f"Dropping what is malformed: {dropper.python(SUMMARY)}.")
        print(f"Repairing what is malformed: {repairer.python(SUMMARY)}.")
        print(f"The original still has its {original.count_rows()} rows.")
        best = max(dropper, repairer, key=Sandbox.count_rows)

        best.operate("pause")
        print("Paused the better fork. It holds no memory now, and could wait for days.")
        best.operate("resume")
        print(f"Resumed it, with its variables intact: {best.python(SUMMARY)}.")

        best.run("sh", "-c", "rm *.csv")
        [lost] = best.diff(since="loaded")["removed"]
        print(f"Deleted by mistake: {lost}")
        best.write(lost, best.read(lost, checkpoint="loaded"))
        assert best.diff(since="loaded")["removed"] == []
        print("Restored it from the checkpoint, and kept the work done since.")

        best.python(SAVE)
        Path("clean_expenses.csv").write_bytes(best.read("clean.csv"))
        print("Wrote clean_expenses.csv.")


# The rest is all the client that this needs.

# Runs each piece of code that arrives on one pipe, and sends what it prints down another.
INTERPRETER = """
import contextlib, pathlib, traceback
variables = {}
while True:
    code = pathlib.Path("/tmp/code").read_text()
    with open("/tmp/printed", "w") as printed, contextlib.redirect_stdout(printed):
        try:
            exec(code, variables)
        except Exception:
            print(traceback.format_exc())
"""


@dataclass
class Sandbox:
    id: str

    @classmethod
    def create(cls, **options: object) -> "Sandbox":
        return cls(finish(call("POST", "sandboxes", options))["id"])

    def operate(self, operation: str, **options: object) -> Any:
        return finish(call("POST", f"sandboxes/{self.id}/{operation}", options))

    def fork(self, count: int) -> list["Sandbox"]:
        return [Sandbox(copy["id"]) for copy in self.operate("fork", count=count)["sandboxes"]]

    def delete(self) -> None:
        finish(call("DELETE", f"sandboxes/{self.id}", purge="true"))

    def diff(self, since: str) -> Any:
        query = {"from": since, "path": "/home/user"}
        return json.loads(send("GET", f"sandboxes/{self.id}/diff", None, query))

    def read(self, path: str, **query: str) -> bytes:
        return send("GET", f"sandboxes/{self.id}/files", None, {"path": path, **query})

    def write(self, path: str, content: bytes) -> None:
        send("PUT", f"sandboxes/{self.id}/files", content, {"path": path})

    def run(self, *cmd: str, stdin: str = "") -> str:
        result = call("POST", f"sandboxes/{self.id}/exec", {"cmd": cmd, "stdin": stdin})
        if result["exit_code"] != 0:
            sys.exit(f"{cmd[0]} failed: {result['stderr']}")
        return str(result["stdout"]).strip()

    def start_python(self) -> None:
        self.run("mkfifo", "/tmp/code", "/tmp/printed")
        call("POST", f"sandboxes/{self.id}/commands", {"cmd": ["python3", "-c", INTERPRETER]})

    def python(self, code: str) -> str:
        """Runs code in the sandbox's one Python process, and returns what it printed."""
        printed = self.run("sh", "-c", "cat >/tmp/code && cat /tmp/printed", stdin=code)
        if "Traceback" in printed:
            sys.exit(printed)
        return printed

    def count_rows(self) -> int:
        return int(self.python("print(len(rows))"))


def finish(operation: Any) -> Any:
    """Waits for an operation to end, and returns its result."""
    while operation["state"] in ("pending", "running"):
        operation = call("GET", f"operations/{operation['id']}")
    if operation["state"] == "failed":
        sys.exit(operation["error"]["detail"])
    return operation["result"]


def call(method: str, route: str, body: object = None, **query: str) -> Any:
    return json.loads(
        send(method, route, None if body is None else json.dumps(body).encode(), query)
    )


def send(method: str, route: str, body: bytes | None, query: dict[str, str]) -> bytes:
    url = f"{os.environ['WARREN_URL'].rstrip('/')}/v1/{route}?{urlencode(query)}"
    headers = {"Authorization": f"Bearer {os.environ['WARREN_API_KEY']}", "Prefer": "wait=60"}
    try:
        with urlopen(Request(url, body, headers, method=method)) as response:
            return bytes(response.read())
    except HTTPError as error:
        sys.exit(json.load(error)["detail"])


if __name__ == "__main__":
    if not {"WARREN_URL", "WARREN_API_KEY"} <= os.environ.keys():
        sys.exit(__doc__)
    main()
