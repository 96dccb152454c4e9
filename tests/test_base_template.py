"""What the `base` template promises."""

import io
import zipfile

import pytest

WHEEL = "greeting-1.0-py3-none-any.whl"


def wheel():
    files = {
        "greeting.py": "def main():\n    print('hello')\n",
        "greeting-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\n",
        "greeting-1.0.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n",
        "greeting-1.0.dist-info/entry_points.txt": "[console_scripts]\ngreet = greeting:main\n",
        "greeting-1.0.dist-info/RECORD": "",
    }
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return buffer.getvalue()


@pytest.mark.extra
def test_pip_installs_a_wheel_with_no_flags(sandbox):
    sandbox.write(WHEEL, wheel())
    sandbox.run("pip", "install", WHEEL)
    assert sandbox.run("python", "-c", "import greeting; greeting.main()") == "hello"
    assert sandbox.run("bash", "-lc", "greet") == "hello"


@pytest.mark.extra
def test_python_makes_virtual_environments(sandbox, full):
    # Installing pip into one takes most of a minute under emulation.
    if full:
        sandbox.run("python3", "-m", "venv", "env")
        assert "/home/user/env/" in sandbox.run("env/bin/pip", "--version")
    else:
        sandbox.run("python3", "-m", "venv", "--without-pip", "env")
    script = "import ensurepip, sys; print(sys.prefix, bool(ensurepip.version()))"
    assert sandbox.run("env/bin/python", "-c", script) == "/home/user/env True"


def test_git_commits_and_curl_fetches(sandbox):
    log = sandbox.sh("""
        git init -q repo && cd repo && echo text >file && git add file
        git -c user.name=Test -c user.email=test@example.com commit -qm First
        git log --format=%s
    """)
    assert log == "First"
    assert sandbox.run("curl", "-sS", "file:///home/user/repo/file") == "text"
    assert sandbox.stat("/etc/ssl/certs/ca-certificates.crt")["size"] > 0


def test_sudo_needs_no_password_and_modules_load(sandbox):
    result = sandbox.exec("sudo", "-n", "id", "-un")
    assert (result["stdout"], result["stderr"]) == ("root\n", "")
    assert "overlay" not in sandbox.run("cat", "/proc/filesystems")
    sandbox.run("sudo", "modprobe", "overlay")
    assert "overlay" in sandbox.run("cat", "/proc/filesystems")


def test_the_locale_is_utf_8(sandbox):
    assert sandbox.run("locale", "charmap") == "UTF-8"
    assert sandbox.run("bash", "-lc", "word=café; echo ${#word}") == "4"
