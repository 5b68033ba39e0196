"""report.html, from the real reporter's files, in headless Chromium."""

import json
import shutil
from base64 import b64decode

import numpy as np
import pytest
from support.runs import read_samples, read_steps
from support.tiny import configure, make_groups, make_tokenizer

from glassloop.console import Console
from glassloop.metrics.families import METRICS
from glassloop.metrics.report import page as report_page
from glassloop.metrics.report.curves import Curves
from glassloop.metrics.reporter import Reporter
from glassloop.metrics.splits import Categories
from glassloop.rollout.tokenizer import ChatTokenizer
from glassloop.scripts.cli import main
from glassloop.trajectory import Exchange, Grade, Opening, Problem

MARKUP = '</script><img src="x.png" onerror="document.title=1"><a href="x.html">{{ 7*7 }}<!--'
HOSTILE = f"{MARKUP} \x1b[31m\u202e 😀é"
SHOWN = f"{MARKUP} \\x1b[31m\\u202e 😀é"
CATEGORIES = ["plain", '<a href="x.html">bold</a>']


def write_run(folder, model, steps, seed=0):
    """Two turns with a reply between them. Half the responses are cut, and so is found."""
    config = configure(model, "reward.name=exact")
    chat = ChatTokenizer(config.model, config.data)
    ids = np.array(make_tokenizer().encode(HOSTILE, add_special_tokens=False), np.int32)
    folder.mkdir()
    with Console() as console:
        reporter = Reporter(config, folder, chat, Categories(CATEGORIES, 20), console)
        with reporter.writing(first_step=0):
            for step in range(1, steps + 1):
                groups = make_groups([[1, -1, -1, -1]] * 10, seed + step)
                for number, group in enumerate(groups):
                    group.problem = Problem(
                        HOSTILE, MARKUP, CATEGORIES[number % 2], "", HOSTILE, {}
                    )
                    first, place = group.trajectories[0], np.arange(len(ids))
                    first.response_ids, first.loss_mask = ids, (place < 9) | (place >= 20)
                    first.rollout_logprobs = np.zeros(len(ids), np.float32)
                    first.exchange = Exchange(Opening([], [], False, ids), turns=1 * (place >= 20))
                    first.grade = Grade(1, True, HOSTILE, HOSTILE, extras={MARKUP: 1})
                    for t in group.trajectories:
                        t.exchange = t.exchange or Exchange(
                            first.exchange.opening, turns=0 * t.response_ids
                        )
                        t.response, size = (
                            chat.response_text(t.response_ids.tolist()),
                            len(t.loss_mask),
                        )
                        t.tokens = {
                            "old_logprobs": t.rollout_logprobs + np.float32(2**-10),
                            "entropy": np.arange(size, dtype=np.float32) / 4,
                        }
                reporter.step(step, groups, {}, {"step": 1})
            reporter.validation(steps, groups, {"testing": 1})
    return folder


@pytest.fixture(scope="module")
def run(tmp_path_factory, models):
    return write_run(tmp_path_factory.mktemp("report") / "<b>first", models(), 6)


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed: run `make chromium`")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def visit(browser):
    """Opens a report. Any error or request of the page fails the test."""
    context, trouble = browser.new_context(offline=True), []

    def open_page(folder):
        page, address = context.new_page(), (folder / "report.html").as_uri()
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("console", lambda said: said.type == "error" and trouble.append(said.text))
        page.on("request", lambda r: r.is_navigation_request() or trouble.append(r.url))
        page.goto(address)
        return page

    yield open_page
    context.close()
    assert trouble == []


def data_of(folder):
    text = (folder / "report.html").read_text()
    return json.loads(text.partition('id="data">')[2].partition("</script>")[0])


def chart(page, name):
    return page.locator(".chart", has=page.locator(f"summary > code:text-is('{name}')"))


def lines_of(box):
    box.scroll_into_view_if_needed()
    traces = box.locator(".js-plotly-plot").evaluate("plot => plot.data")
    return {trace["name"]: dict(zip(trace["x"], trace["y"], strict=True)) for trace in traces}


@pytest.mark.slow
def test_charts_overlay_splits_with_the_logged_values(run, visit):
    box, steps = chart(visit(run), "response_stats/response_len"), read_steps(run)
    for name, part in (("all", ""), ("correct", "correct/"), ("incorrect", "incorrect/")):
        logged = {step: row[f"response_stats/{part}response_len"] for step, row in steps.items()}
        assert lines_of(box)[name] == pytest.approx(logged)
    box.locator("select").select_option("category")
    assert sorted(box.locator(".legendtext").all_text_contents()) == sorted(["all", *CATEGORIES])
    assert box.locator("svg a").count() == 0


def test_every_key_is_on_a_chart_with_a_meaning(run):
    data = data_of(run)
    drawn = {line["key"] for chart in data["charts"] for line in chart["lines"]}
    logged = {key for row in read_steps(run).values() for key in row}
    aliases = {alias for metric in METRICS for alias in metric.aliases}
    assert drawn == logged - aliases - {"step", "format_version"}
    assert all(
        len(chart["meaning"]) > 1 and chart["section"] != "Other" for chart in data["charts"]
    )


@pytest.mark.slow
def test_findings_come_first_and_lead_to_their_curves(run, visit):
    page = visit(run)
    assert page.locator("main > section").first.get_attribute("id") == "findings"
    page.locator(".finding", has_text="truncation").get_by_text("response_len/max").click()
    box = chart(page, "rollout/response_len/max")
    assert box.is_visible() and 0 <= box.bounding_box()["y"] < page.viewport_size["height"]
    assert len(lines_of(box)[""]) == 6
    page.get_by_text("response_stats/truncated_frac").first.click()
    assert chart(page, "response_stats/truncated_frac").locator(".shapelayer path").count() == 1


@pytest.mark.slow
def test_the_search_reads_names_and_meanings(run, visit):
    page = visit(run)
    page.fill("#search", "ZLIB shrinks")
    names = page.locator(".chart:visible summary > code").all_text_contents()
    assert names == ["response_stats/repetition_frac"]
    page.fill("#search", "no such words")
    assert page.locator("#no-match").is_visible()


@pytest.mark.slow
def test_the_filters_choose_what_the_files_hold(run, visit):
    page = visit(run)
    page.select_option("#step", label="2")
    assert page.locator(".group").count() == 8
    page.click("#more")
    assert page.locator(".sample").count() == 40
    page.select_option("#category", label="plain")
    wanted = [s for s in read_samples(run, 2) if s["category"] == "plain"]
    for field, label, fits in (
        ("#correctness", "incorrect", lambda s: not s["correct"]),
        ("#truncation", "truncated", lambda s: s["finish_reason"] == "length"),
    ):
        page.select_option(field, label=label)
        wanted = list(filter(fits, wanted))
        stats = page.locator(".sample p.muted").all_text_contents()
        assert [text.split(", ")[2] for text in stats] == [
            f"{len(s['response_ids'])} tokens" for s in wanted
        ]
    assert len(wanted) == 10


@pytest.mark.slow
def test_turns_are_shaded_and_all_text_stays_text(run, visit):
    page = visit(run)
    sample = page.locator(".sample").first
    assert "".join(sample.locator(".turn pre").all_text_contents()) == SHOWN
    assert sample.locator(".turn").count() == 2
    assert sample.locator(".reply").text_content() == MARKUP[9:20]
    assert page.locator(".group > pre").nth(1).text_content() == f"Answer: {SHOWN}"
    assert sample.locator("span").nth(3).get_attribute("title") == "entropy 0.75"
    page.select_option("#shade", "mismatch")
    assert sample.locator("span").nth(3).get_attribute("title") == "mismatch 0.000977"
    assert page.locator("#shade option[value=gap]").evaluate("option => option.disabled")
    page.fill("#search", "script")
    assert page.locator("img, b, [href$='x.html']").count() == 0 and "<b>first" in page.title()


@pytest.mark.slow
def test_several_runs_share_charts_and_a_killed_one_opens(run, models, visit, tmp_path):
    killed = write_run(tmp_path / "killed", models(), 4, seed=9)
    log = killed / "metrics.jsonl"
    log.write_bytes(log.read_bytes()[:-200])
    (killed / "trajectories" / "step_000003.parquet").write_bytes(b"PAR1 and no more")
    assert main(["report", str(killed), str(run)]) == 0
    page = visit(killed)
    drawn = lines_of(chart(page, "optimization/entropy"))
    assert {name: len(line) for name, line in drawn.items()} == {"killed": 4, "&lt;b&gt;first": 6}
    assert "unreadable: step 3" in page.locator("#left-out").text_content()
    page.select_option("#run", "1")
    assert page.locator("#step option").count() == 7
    page.set_viewport_size({"width": 360, "height": 700})
    page.emulate_media(color_scheme="dark")
    page.wait_for_function("() => document.documentElement.scrollWidth <= 360")


@pytest.mark.slow
def test_a_run_with_no_whole_line_yet_opens(tmp_path, visit, capsys):
    assert main(["report", str(tmp_path)]) == 2 and "no metrics.jsonl" in capsys.readouterr().err
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "rew')
    assert main(["report", str(tmp_path)]) == 0
    assert visit(tmp_path).locator("#left-out").text_content() == "There are no trajectories."


def test_a_page_keeps_its_budget_and_says_what_it_left_out(run, tmp_path, monkeypatch):
    assert data_of(run)["runs"][0]["left_out"] == "All 280 trajectories are here."
    monkeypatch.setattr(report_page, "SAMPLE_BYTES", 60_000)
    report_page.write_report([copy := shutil.copytree(run, tmp_path / "copy")])
    (found,) = data_of(copy)["runs"]
    groups = [group for step in found["steps"] for group in step["groups"]]
    assert 40_000 < len(json.dumps(groups, ensure_ascii=False).encode()) <= 60_000
    assert f"{4 * len(groups)} of 280 trajectories" in found["left_out"]
    assert all(len({g["category"] for g in step["groups"]}) == 2 for step in found["steps"])


def test_curves_over_the_budget_are_averaged_in_the_splits_first():
    curves = Curves()
    for step in range(1000):
        curves.add(step, {"a/whole": step} | {f"a/{i}/split": step for i in range(12)})
    found = curves.pack(30_000)
    whole, split = (
        np.frombuffer(b64decode(found["curves"][key][1]), "<f4") for key in ("a/whole", "a/0/split")
    )
    assert len(json.dumps(found["curves"])) < 30_000 and "mean of 4 steps." in found["thinned"]
    assert whole.tolist() == list(range(1000)) and split[:2].tolist() == [1.5, 5.5]
