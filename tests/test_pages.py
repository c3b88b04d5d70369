"""report.html in headless Chromium. Every page is checked for requests and console errors."""

import json
import math
import os
import shutil
import stat
from pathlib import Path

import pytest
import tensortap
import torch
from models import data_of_page, decoder, features, mlp, record, tokens
from playwright.sync_api import sync_playwright
from torch import nn

MARKUP = "</script><!--<img src=x onerror=alert(1)><b id='injected'>{a|b}&amp;中文"
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
CHOSEN = "[role=treeitem][aria-selected=true]"


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "these tests need Chromium on PATH: apt-get install chromium"
    with sync_playwright() as driver:
        # Playwright turns the sandbox off unless it is asked for, and root cannot have it.
        yield driver.chromium.launch(executable_path=chromium, args=QUIET, chromium_sandbox=os.geteuid() != 0)


@pytest.fixture(scope="module")
def tab(browser):
    """One for all tests, since starting a renderer costs more than drawing a page."""
    page, problems = browser.new_page(viewport={"width": 1366, "height": 768}, offline=True), []
    page.set_default_timeout(120_000)
    page.on("request", lambda request: problems.append(request.url))
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(error.stack))
    page.on("dialog", lambda dialog: problems.append(dialog.message) or dialog.dismiss())
    return page, problems


@pytest.fixture
def visit(tab):
    page, problems = tab
    page.emulate_media(color_scheme="light")
    problems.clear()

    def run(path):
        assert stat.S_IMODE(Path(path).stat().st_mode) & ~0o640 == 0
        address = Path(path).absolute().as_uri()
        page.goto(address)
        settle(page)
        assert problems == [address]
        problems.clear()
        return page

    run.problems = problems
    yield run
    settle(page)
    assert problems == []


def settle(page):
    """Charts are drawn in the frame in which they get a size."""
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")


def on_chart(page, label, expression, argument=None):
    settle(page)
    script = f"(box, argument) => {{ const chart = echarts.getInstanceByDom(box); return {expression}; }}"
    return page.locator(f".chart[aria-label*='{label}']").first.evaluate(script, argument)


def series(page, label):
    return on_chart(page, label, "chart.getOption().series.map(({name, data, links}) => ({name, data, links}))")


def point_at(page, label, index, value):
    """Moves the mouse onto a point of a series."""
    box = page.locator(f".chart[aria-label*='{label}']")
    x, y = on_chart(page, label, "chart.convertToPixel({seriesIndex: argument[0]}, argument[1])", [index, value])
    box.hover(position={"x": x, "y": y})


def click_at(page, *point):
    point_at(page, *point)
    page.mouse.down()
    page.mouse.up()


def scaled(module, factor):
    module.register_forward_hook(lambda _module, _inputs, output: output * factor)


class Dented(nn.GELU):
    def forward(self, x):
        y = super().forward(x)
        y[0, 7, 20] += 3
        return y


@pytest.fixture(scope="module")
def dented(tmp_path_factory):
    folder, target = tmp_path_factory.mktemp("dented"), decoder()
    target.blocks[1].act = Dented()
    for name, model in [("target", target), ("golden", decoder())]:
        record(model, folder / name, tokens(), task="tensor", level="L0")
    return tensortap.compare(folder / "target", folder / "golden", folder / "out")


def test_a_comparison_opens_at_its_culprit(visit, dented):
    page, culprit = visit(dented.page), dented.culprit
    assert page.inner_text("h1") == "✖ The runs part in blocks.1.act, in forward, at step 0 on rank 0."
    assert all(
        text in page.inner_text("#verdict") for text in [culprit.reason, culprit.source, culprit.code, "Try next"]
    )
    assert page.get_attribute(CHOSEN, "title") == "blocks.1.act" and "culprit" in page.inner_text(CHOSEN)
    row = page.inner_text("#row")
    assert culprit.value in row and row.count("float32 [2, 24, 128]") == 2 and row.count("models.py:") == 2

    plot = {one["name"]: one["data"] for one in series(page, "order of execution") if one["data"]}
    (position, power, _), *_ = plot["introduced"]
    assert power == pytest.approx(math.log10(culprit.relative_error), abs=1e-3)
    assert max(top for _, top in plot["expected round-off"]) < power < 0
    assert min(point[0] for point in plot["inherited"]) > position

    click_at(page, "order of execution", 2, plot["inherited"][-1][:2])
    assert "inherited" in page.inner_text("#row") and page.get_attribute(CHOSEN, "title") != "blocks.1.act"


def test_a_stored_tensor_shows_where_its_error_sits(visit, dented):
    page = visit(dented.page)
    assert "largest at token 7, channel 20-21" in page.inner_text("#row")
    assert [cell for cell in series(page, "Where in the tensor")[0]["data"] if cell[2]] == [[10, 7, 25]]
    target, golden = (one["data"] for one in series(page, "Histograms"))
    assert target[-1] == 0 > golden[-1]  # the logarithm of one element, and none
    assert [sum(side) for side in data_of_page(dented.page)["units"][0]["pictures"][0][1]["histograms"]] == [
        2 * 24 * 128
    ] * 2


def test_the_keyboard_is_enough(visit, dented):
    page = visit(dented.page)

    def after(*keys):
        for key in keys:
            page.keyboard.press(key)
        return page.get_attribute(CHOSEN, "title")

    page.keyboard.press("/")
    page.keyboard.type("2.ATT")
    assert page.locator("[role=treeitem]").count() == 5
    assert after("Enter", "ArrowDown") == "blocks.2.attention.q" and "blocks.2.attention.q" in page.inner_text("#row")
    assert after("/", "Backspace", "Tab", "ArrowLeft") == "blocks.2.attention"
    assert after("ArrowLeft", "ArrowDown") == "blocks.2.up"
    assert after("ArrowUp", "ArrowRight", "ArrowRight") == "blocks.2.attention.q"
    before = page.inner_text("#row h3")
    after("Tab", "Home")
    assert before != page.inner_text("#row h3") == "Module.blocks.2.attention.q.Linear.forward.0.input.0"


def test_it_follows_the_systems_theme_until_told_otherwise(visit, dented):
    page = visit(dented.page)

    def colours():
        band = on_chart(page, "order of execution", "chart.getOption().series[0].color")
        return page.evaluate("getComputedStyle(document.body).backgroundColor"), band

    light = colours()
    page.emulate_media(color_scheme="dark")
    page.wait_for_selector("[data-theme=dark]")
    assert all(one != other for one, other in zip(light, colours()))
    page.get_by_role("button", name="Light").press("Enter")
    assert colours() == light


def test_the_policy_lets_no_other_script_run(visit, dented):
    page = visit(dented.page)
    with page.expect_console_message():
        page.evaluate("document.body.append(Object.assign(document.createElement('script'), {text: 'ran = true'}))")
    assert page.evaluate("window.ran") is None and "Content Security Policy" in visit.problems.pop()


def test_markup_stays_text_on_every_page(visit, cli):
    def check(path):
        page = visit(path)
        assert MARKUP in page.inner_text("#verdict") and page.locator("img, #injected").count() == 0
        return page

    for name, factor in [("golden", 1), ("<b>target", 2), ("nan", math.nan)]:
        model = mlp()
        model.add_module(MARKUP, nn.Tanh())
        scaled(model[-1], factor)
        record(model, name, features())
    page = check(cli("compare", "<b>target", "golden", "--json", status=1).answer["page"])
    point_at(page, "order of execution", 3, series(page, "order of execution")[3]["data"][0][:2])
    assert MARKUP in page.inner_text(".tip") and "<b>target" in page.inner_text("header")
    assert page.locator("img, #injected").count() == 0
    check(cli("advisor", "-i", "nan", "--json", status=1).answer["page"])
    for name, value in [("a.log", 1), ("b.log", 2)]:
        Path(name).write_text(json.dumps({"step": 1, "data": {MARKUP: value}}))
    check(cli("curves", "a.log", "b.log", "--json", status=1).answer["page"])


def test_steps_by_ranks_and_what_was_not_compared(visit, cli):
    for name, factor in [("golden", 1), ("faulty", 2)]:
        model = mlp()
        scaled(model[1], factor)
        record(model, name, features())
    for step, rank in [(step, rank) for step in range(3) for rank in range(4)]:
        shutil.copytree("golden/step0/rank0", f"all/step{step}/rank{rank}")
        source = "faulty" if (step, rank) == (2, 1) else "golden"
        if (step, rank) != (1, 3):
            shutil.copytree(f"{source}/step0/rank0", f"some/step{step}/rank{rank}")
    answer = cli("compare", "some", "all", "--json", status=1).answer
    cells = {(step, rank): state for step, rank, state, _ in data_of_page(answer["page"])["heat"]["cells"]}
    assert (cells.pop((2, 1)), cells.pop((1, 3)), [*cells.values()]) == (
        "introduced",
        "not_compared",
        ["identical"] * 10,
    )

    page = visit(answer["page"])
    picked = page.locator("[aria-label='Step and rank'] :checked")
    assert picked.inner_text() == "step 2, rank 1" and answer["missing"][0] in page.inner_text("main")
    click_at(page, "by step and rank", 0, [3, 1])
    assert picked.inner_text() == "step 1, rank 3" and "golden only" in page.inner_text("#row")
    click_at(page, "by step and rank", 0, [0, 0])
    assert "identical" in page.inner_text("#row") and "from 4 of 12" in page.inner_text("#left")

    for flags, status, words in [("--rank 0", 0, "identical"), ("--rank 3", 3, "missing"), ("--rank 9", 3, "missing")]:
        answer = cli("compare", "some", "all", "--json", *flags.split(), status=status).answer
        assert words in visit(answer["page"]).inner_text("h1")


def test_a_collectors_root_has_one_page_with_the_stage_at_fault(visit, cli):
    for root, factor in [("golden", 1), ("target", math.nan)]:
        model = mlp()
        record(model, f"{root}/actor_compute_log_prob", features())
        scaled(model[1], factor)
        record(model, f"{root}/actor_update", features())
    page = visit(cli("compare", "target", "golden", "--json", status=1).answer["page"])
    assert "in actor_update, module 1," in page.inner_text("h1") and "culprit" in page.inner_text(CHOSEN)
    assert [str(path) for path in Path("output").rglob("*.html")] == ["output/report.html"]
    page = visit(cli("advisor", "-i", "target", "--json", status=1).answer["page"])
    assert "in actor_update, module 1," in page.inner_text("h1") and "rank 0, in actor_update" in page.inner_text(
        "main"
    )


class Relay(nn.Module):
    """A hundred rows for one operator."""

    def __init__(self):
        super().__init__()
        self.factor = 1

    def forward(self, parts):
        return [parts[0] * self.factor, *parts[1:]]


def test_200_000_rows_fit_and_say_what_they_leave_out(visit):
    model = nn.Sequential(*(nn.Sequential(*(Relay() for _ in range(40))) for _ in range(50)))
    for name, factor in [("golden", 1), ("target", 2)]:
        model[43][17].factor = factor
        with tensortap.capture(model, name, level="L0"):
            model(list(torch.arange(1.0, 201).reshape(50, 4)))
    answer = tensortap.compare("target", "golden", "out")
    rows = answer.coverage["paired"]
    assert rows >= 200_000 and Path(answer.page).stat().st_size < 10_000_000

    page = visit(answer.page)
    assert page.get_attribute(CHOSEN, "title") == "43.17"
    assert f"10,000 of {rows:,} rows" in page.inner_text("#left") and answer.reports[0] in page.inner_text("#left")
    page.fill("[type=search]", ".")
    assert page.inner_text("[role=status]").startswith("2,000 found")


def test_an_atb_model_opens_at_its_operation(visit, cli, stand_in):
    for name, arguments in [("float", ""), ("w8a8", "--w8a8 --wrong-scale 1 --wrong-linear down --factor 2")]:
        cli("llm", "dump", "--exec", f"{stand_in()} --layers 2 {arguments}", "-o", name, "-er", "0,0", status=0)
    target, golden = (next(Path(name).glob("msit_dump_*")) for name in ["w8a8", "float"])
    answer = cli("llm", "compare", "-mp", target, "-gp", golden, "--json", status=1).answer
    assert visit(answer["page"]).get_attribute(CHOSEN, "title") == answer["culprit"]["module"]


def test_the_advisor_draws_the_way_to_the_end_of_the_dtype(visit, cli):
    model = nn.Sequential(nn.Identity(), nn.Linear(4, 4, bias=False)).half()
    nn.init.constant_(model[1].weight, 1)
    with tensortap.capture(model, "dump", level="L0") as run:
        for step in range(15):
            model(torch.full((2, 4), 2.0**step).half())
            run.step()
    answer = cli("advisor", "-i", "dump", "-o", "logs/advice.txt", "--json", status=1).answer
    assert answer["page"] == "logs/report.html"
    page = visit(answer["page"])
    assert "module 1, in forward, at step 14 on rank 0" in page.inner_text("h1")
    sizes, crosses = (one["data"] for one in series(page, "Over steps"))
    assert [round(10**size) for size in sizes[:-1]] == [4 * 2**step for step in [0, 4, 8, 10, 11, 12, 13]]
    assert [step for step, _ in crosses] == [7] and "float16 ends at 65504" in page.inner_text("main")

    record(mlp(), "healthy", features())
    assert "No NaN" in visit(cli("advisor", "-i", "healthy", "--json", status=0).answer["page"]).inner_text("h1")


def test_the_advisor_draws_ranks_as_lanes(visit, cli):
    def call(*numbers):
        kind = {"type": "torch.Tensor", "dtype": "torch.float32", "shape": [4, 8]}
        given, result = ({**kind, **dict.fromkeys(["Max", "Min", "Mean", "Norm"], number)} for number in numbers)
        return {"input_args": [given], "input_kwargs": {}, "output": [result]}

    for rank, own in enumerate([1.0, math.nan]):
        calls = {"Torch.log": (2.0, own), "Distributed.all_reduce": (own, math.nan), "Torch.abs": (math.nan, math.nan)}
        data = {f"{name}.0.forward": call(*numbers) for name, numbers in calls.items()}
        Path(f"dump/step0/rank{rank}").mkdir(parents=True)
        Path(f"dump/step0/rank{rank}/dump.json").write_text(json.dumps({"level": "L1", "data": data}))
    page = visit(cli("advisor", "-i", "dump", "--json", status=1).answer["page"])
    assert on_chart(page, "lanes", "chart.getOption().yAxis[0].data") == ["rank 0", "rank 1"]
    graph = series(page, "lanes")[0]
    lanes = [node["value"][1] for node in graph["data"]]
    assert lanes[0] == 1 and (1, 0) in [(lanes[link["source"]], lanes[link["target"]]) for link in graph["links"]]


def test_long_curves_keep_their_parting_and_their_spikes(visit, cli):
    def write(name, loss):
        lines = (json.dumps({"step": step, "data": {"loss": loss(step), "kl": 0.5}}) for step in range(1, 20_001))
        Path(name).write_text("\n".join(lines))

    write("golden.log", lambda step: 2.001)
    write("target.log", lambda step: {15_003: 9.001, 19_999: math.nan}.get(step, 2.101 if step >= 12_347 else 2.001))
    page = visit(cli("curves", "target.log", "golden.log", "--json", status=1).answer["page"])
    assert "part at step 12347" in page.inner_text("h1") and "The CSV has every point" in page.inner_text("main")
    target, golden, broken, difference = (dict(one["data"]) for one in series(page, "Both runs")[:4])
    assert len(target) <= 4001 and (target[12_347], target[15_003], golden[12_347]) == (2.101, 9.001, 2.001)
    assert [*broken] == [19_999] and difference[12_347] == pytest.approx(0.1 / 2.001)
    page.get_by_label("Metrics").press("ArrowDown")
    assert {value for _, value in series(page, "Both runs")[0]["data"]} == {0.5}


def test_where_a_page_is_written_and_where_not(cli):
    record(mlp(), "dump", features())
    for flags in [["--no-rows"], ["--save-share", "share"]]:
        assert "page" not in cli("compare", "dump", "dump", "--json", *flags, status=0).answer
    assert "page" not in cli("compare", "--merge", "share", "--json", status=0).answer
    Path("silent").symlink_to(os.devnull)
    assert "page" not in cli("advisor", "-i", "dump", "-o", "silent", "--json", status=0).answer
    assert not list(Path().rglob("*.html"))

    Path("report.html").write_text("someone else's")
    for _ in range(2):
        assert cli("advisor", "-i", "dump", status=0).stdout.endswith("In a browser: report-2.html\n")
        assert cli("compare", "dump", "dump", status=0).stdout.endswith("In a browser: output/report.html\n")
    assert Path("report.html").read_text() == "someone else's"
