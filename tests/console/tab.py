"""A browser's tab on the console. Things are found as a person finds them: by role and name."""

from contextlib import contextmanager
from urllib.parse import urlsplit


class Tab:
    def __init__(self, page, server, api):
        self.page = page
        self._server = server
        self._api = api

    def run_cli(self, *arguments, key=None, url=None, check=True, **variables):
        """`warren console`, with no browser but the one in `variables`."""
        ours = {"WARREN_URL": url or self._server.url, "WARREN_API_KEY": key or self._api.key}
        environment = self._server.environment(**ours, DISPLAY="", WAYLAND_DISPLAY="", BROWSER="")
        return self._server.cli("console", *arguments, env=environment | variables, check=check)

    def sign_in(self, **how):
        """Returns the link, which is spent."""
        link = self.run_cli(**how).stdout.strip()
        self.page.goto(link)
        self.button("Sign out").wait_for()
        return link

    def open(self, place):
        self.page.goto(urlsplit(self.page.url)._replace(fragment=f"/{place}").geturl())

    def key(self):
        return self.page.evaluate("JSON.parse(sessionStorage.session).key")

    def find(self, role, name):
        return self.page.get_by_role(role, name=name, exact=True)

    def button(self, name):
        return self.find("button", name)

    def follow(self, name):
        self.find("link", name).click()

    def row(self, table, text):
        return self.find("table", table).get_by_role("row").filter(has_text=text)

    def submit(self, verb, **fields):
        """Fills in the open dialog, whose fields are named with `_` for a space."""
        dialog = self.page.get_by_role("dialog")
        for label, value in fields.items():
            dialog.get_by_label(label.replace("_", " ")).fill(value)
        dialog.get_by_role("button", name=verb, exact=True).click()
        return dialog

    def answer(self, verb, **fields):
        """As `submit`, and it must succeed."""
        self.submit(verb, **fields).wait_for(state="detached")

    def run(self, script):
        """On the tab of commands. Returns the output's element."""
        self.find("textbox", "Command").fill(script)
        self.button("Run").click()
        self.find("heading", script).wait_for()
        return self.find("log", "Output")

    def type_in_terminal(self, line):
        """Returns the screen's element."""
        terminal = self.find("region", "Terminal")
        terminal.get_by_text("connected", exact=True).wait_for()
        self.page.keyboard.type(f"{line}\n")
        return terminal.locator(".xterm-rows")

    def choose_step(self, summary):
        """On the timeline. Returns the viewer's element."""
        self.row("Steps", summary).get_by_role("button").click()
        return self.find("region", "Step")

    def notice(self, text):
        return self.page.locator("#notices").get_by_text(text)

    @contextmanager
    def offline(self):
        self.page.context.set_offline(True)
        try:
            yield
        finally:
            self.page.context.set_offline(False)

    def tab_to(self, control, key="Tab"):
        """Presses the key until the control has the focus."""
        control.wait_for()
        for _ in range(60):
            if control.evaluate("it => it === document.activeElement"):
                return
            self.page.keyboard.press(key)
        raise AssertionError(f"{key} never reaches {control}")
