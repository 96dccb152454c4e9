"""The code interpreter, through E2B's SDKs, the native API and MCP."""

import base64

import pytest
from conftest import shared
from harness import Sandbox as NativeSandbox
from harness import patience, refused

from .conftest import SdkServer, both_ways

interpreter = pytest.importorskip("e2b_code_interpreter")
pytestmark = [pytest.mark.host_only, pytest.mark.extra, pytest.mark.timeout(patience(3600))]

TEMPLATE = "code-interpreter-v1"
CHART = """
import matplotlib.pyplot as plt, pandas
frame = pandas.read_csv("sales.csv")
frame.plot.bar(x="city")
plt.show()
frame
"""


@pytest.fixture(scope="module")
def server(internet):
    yield from shared(SdkServer(internet, TEMPLATE))


@pytest.fixture(scope="module", autouse=True)
def booted(server):
    """If the seed's agent is not this build's, the first create boots for longer than SDKs wait."""
    api = server.new_project()
    api.operate("POST", "/v1/sandboxes", json={"template": TEMPLATE})
    api.delete_everything()


@pytest.fixture
def sandbox(api):
    return interpreter.Sandbox.create(envs={"GIVEN": "at create"})


def test_pandas_draws_a_chart_and_the_frame_survives_a_fork_a_pause_and_a_rollback(api, sandbox):
    imported = "import sys; {'pandas', 'matplotlib.pyplot'} <= sys.modules.keys()"
    assert sandbox.run_code(imported).text == "True"
    sandbox.files.write("sales.csv", "city,total\nOslo,3\nLima,4\n")
    chart, table = sandbox.run_code(CHART).results
    assert base64.b64decode(chart.png).startswith(b"\x89PNG") and not chart.is_main_result
    assert "<td>Lima</td>" in table.html and table.is_main_result
    assert table.data == {"city": ["Oslo", "Lima"], "total": [3, 4]}
    bars = [(bar.group, bar.label, bar.value) for bar in chart.chart.elements]
    assert bars == [("total", "Oslo", 3), ("total", "Lima", 4)]

    total = "int(frame.total.sum())"
    [fork] = sandbox.fork()
    assert fork.run_code(total).text == "7"
    snapshot = sandbox.create_snapshot()
    sandbox.run_code("del frame")
    sandbox.pause()
    assert sandbox.connect().run_code(total).error.name == "NameError"
    NativeSandbox(api, sandbox.sandbox_id).rollback(snapshot.snapshot_id)
    assert sandbox.run_code(total).text == "7"


def test_results_have_e2bs_forms_and_the_native_api_keeps_a_strings_quotes(api, sandbox):
    assert sandbox.run_code("'text'").text == "text"
    native = api.post(f"/v1/sandboxes/{sandbox.sandbox_id}/code", code="'text'")
    assert native["results"][0]["text"] == "'text'"
    [result] = sandbox.run_code("import numpy; {'a': numpy.arange(2), 1: float('nan')}").results
    assert result.json == {"a": [0, 1], "1": None}
    assert sandbox.run_code("[object()]").results[0].formats() == ["text"]


def test_each_kind_of_chart_comes_with_its_data(sandbox):
    code = """
import datetime, matplotlib.pyplot as plt
figure, (line, dots, pie, box, bar) = plt.subplots(5)
line.plot([datetime.date(2030, 1, day) for day in (1, 2)], [1, float("nan")], label="gap")
line.axhline(5)
line.set_ylabel("Time (s)")
dots.scatter(["a", "b"], [3, 4])
pie.pie([3, 1], labels=["most", "rest"])
box.boxplot([[1, 2, 3, 4, 50]], labels=["spread"])
bar.barh(["wide"], [7])
plt.show()
"""
    [result] = sandbox.run_code(code, timeout=patience(300)).results
    line, dots, pie, box, bar = result.chart.elements
    assert (line.x_scale, line.y_unit) == ("datetime", "s")
    [gap] = line.elements
    assert gap.points == [("2030-01-01T00:00:00", 1), ("2030-01-02T00:00:00", None)]
    assert dots.elements[0].points == [("a", 3), ("b", 4)]
    assert [(it.label, it.angle) for it in pie.elements] == [("most", 270), ("rest", 90)]
    quartiles = {"first_quartile": 2, "median": 3, "third_quartile": 4}
    spread = {"label": "spread", "min": 1, "max": 4, "outliers": [50], **quartiles}
    assert [vars(it) for it in box.elements] == [spread]
    assert [(it.label, it.value) for it in bar.elements] == [("wide", 7)]


def test_a_chart_names_what_was_plotted_and_not_what_was_drawn(sandbox):
    code = """
import matplotlib.pyplot as plt, seaborn
figure, (thinned, means, errors, hues, mixed) = plt.subplots(5)
thinned.bar(list("abc"), [1, 2, 3]); thinned.set_xticks([0])
means.boxplot([1, 2, 3, 4, 50], showmeans=True)
errors.errorbar([1, 2], [3, 4], yerr=0.5, capsize=2, label="measured")
seaborn.lineplot(x=[1, 2, 1, 2], y=[1, 2, 3, 4], hue=list("ppqq"), ax=hues)
mixed.plot([1, 2]); mixed.scatter([1], [1])
plt.show()
[chr(0xD83D)]
"""
    drawn, shown = sandbox.run_code(code, timeout=patience(600)).results
    thinned, means, errors, hues, mixed = drawn.chart.elements
    labels = [[it.label for it in chart.elements] for chart in (thinned, errors, hues)]
    assert labels == [["a", "b", "c"], ["measured"], ["p", "q"]]
    assert (means.elements[0].outliers, mixed.type) == ([50], "unknown")
    assert shown.formats() == ["text"]


def test_scipy_scikit_learn_seaborn_and_plotly_work(sandbox):
    code = """
import plotly.graph_objects, scipy.linalg, seaborn, sklearn.linear_model
slope = sklearn.linear_model.LinearRegression().fit([[1], [2]], [2, 4]).coef_[0]
seaborn.barplot(x=["a"], y=[scipy.linalg.det([[3]])])
round(slope), plotly.graph_objects.Figure().add_bar(y=[1]).data[0].type
"""
    done = sandbox.run_code(code, timeout=patience(600))
    assert done.text == "(2, 'bar')", done.error
    [drawn] = [it.chart for it in done.results if it.png]
    assert [(it.label, it.value) for it in drawn.elements] == [("a", 3)]


@both_ways
def test_output_errors_variables_and_an_interrupt(sandbox):
    code = "import os, sys; print(os.getenv('GIVEN'), os.getenv('ONCE')); print(1, file=sys.stderr)"
    logs = sandbox.run_code(code, envs={"ONCE": "it's"}).logs
    assert ("".join(logs.stdout), "".join(logs.stderr)) == ("at create it's\n", "1\n")
    assert "".join(sandbox.run_code(code).logs.stdout) == "at create None\n"
    error = sandbox.run_code("def divide(): return 1 / 0\ndivide()").error
    assert error.name == "ZeroDivisionError" and "in divide" in error.traceback

    class Enough(Exception):
        pass

    def hang_up(_):
        raise Enough

    with pytest.raises(Enough):
        sandbox.run_code("kept = 5; print(flush=True)\nwhile True: pass", on_stdout=hang_up)
    assert sandbox.run_code("kept").text == "5"


def test_fresh_sandboxes_share_no_random_numbers(api):
    draw = "import numpy, random; print(random.random(), numpy.random.random())"
    first, second = ("".join(interpreter.Sandbox.create().run_code(draw).logs.stdout) for _ in "12")
    assert len({*first.split(), *second.split()}) == 4


def test_bash_and_javascript_keep_their_variables_through_an_interrupt(api, sandbox):
    def run(code, language, **options):
        path = f"/v1/sandboxes/{sandbox.sandbox_id}/code"
        return api.post(path, code=code, language=language, **options)

    assert run("kept=4; cd /tmp; (exit 3)", "bash")["error"]["value"] == "3"
    assert run("continue", "bash", timeout_s=int(patience(30)))["timed_out"] is False
    assert run("sleep 1000; kept=lost", "bash", timeout_s=2)["timed_out"]
    assert run('echo "$kept $PWD $GIVEN"', "bash")["stdout"] == "4 /tmp at create\n"

    assert run("const kept = await Promise.resolve({a: 1}); 2", "js")["results"][0]["text"] == "2"
    assert run("while (true);", "js", timeout_s=2)["timed_out"]
    result = run("console.log(process.env.GIVEN); kept", "js")
    assert (result["stdout"], result["results"][0]["text"]) == ("at create\n", "{ a: 1 }")
    assert run("missing()", "js")["error"]["name"] == "ReferenceError"
    with refused("invalid_request") as refusal:
        run("1", "cobol")
    assert "cobol" in refusal.value.detail


def test_a_context_has_its_own_variables_until_it_is_restarted(sandbox):
    context = sandbox.create_code_context(cwd="/tmp")
    assert sandbox.run_code("import os; own = os.getcwd(); own", context=context).text == "/tmp"
    assert sandbox.run_code("own").error.name == "NameError"
    sandbox.restart_code_context(context)
    assert sandbox.run_code("own", context=context).error.name == "NameError"
    assert sandbox.run_code("import os; os._exit(1)", context=context).error.name == "KernelDied"
    sandbox.remove_code_context(context)
    assert [it.language for it in sandbox.list_code_contexts()] == ["python"]


def test_the_native_reply_is_bounded_and_needs_an_interpreter(api, sandbox):
    flood = "print('start', flush=True)\nfor _ in range(9): print('x' * 2**20, flush=True)\n1 / 0"
    result = api.post(f"/v1/sandboxes/{sandbox.sandbox_id}/code", code=flood)
    assert result["truncated"] and result["stdout"].startswith("start")
    assert len(result["stdout"]) <= 8 << 20 and result["error"]["name"] == "ZeroDivisionError"
    with refused("invalid_request") as refusal:
        api.post(f"{api.create().path}/code", code="1")
    assert TEMPLATE in refusal.value.detail


@pytest.mark.parametrize("transport", [pytest.param("stdio", marks=pytest.mark.long), "http"])
def test_an_mcp_client_gets_a_chart_as_an_image(api, transport, full):
    from harness.mcp_client import connect

    with connect(api, transport) as tools:
        box = {"sandbox": tools.json("create_sandbox")["id"]}
        tools.texts("write_file", **box, path="sales.csv", content="city,total\nOslo,3\nLima,4\n")
        status, chart, table, _ = tools.blocks("run_code", **box, code=CHART, timeout_s=600)
        assert status.text == "done" and "Lima" in table.text
        assert chart.mime_type == "image/png" and base64.b64decode(chart.data)[1:4] == b"PNG"
        if not full:
            return

        status, error, _ = tools.texts("run_code", **box, code="del frame; frame")
        assert status == "failed" and "NameError" in error and "\x1b" not in error
        # The cell changed no file, but it counts.
        assert tools.json("undo", **box)["undone"] == [3]
        assert tools.texts("run_code", **box, code="len(frame)")[:2] == ["done", "result:\n2"]


@both_ways
def test_the_javascript_sdk(node):
    assert node("interpreter.mjs") == "done"


def test_copies_draw_different_numbers_unless_the_user_gave_a_seed(api, sandbox):
    def draws_of_two_copies():
        draw = "print(random.random(), numpy.random.random(), generator.random())"
        copies = NativeSandbox(api, sandbox.sandbox_id).fork(count=2)
        draws = [api.post(f"{copy.path}/code", code=draw)["stdout"].split() for copy in copies]
        for copy in copies:
            copy.delete()
        return [first == second for first, second in zip(*draws, strict=True)]

    sandbox.run_code("import numpy, random; generator = numpy.random.default_rng()")
    assert draws_of_two_copies() == [False] * 3
    sandbox.run_code(
        "random.seed(0); numpy.random.seed(0); generator = numpy.random.default_rng(0)"
    )
    assert draws_of_two_copies() == [True] * 3
