"""report.html in headless Chromium. The tests share one browser, and most of them one page."""

import json
import shutil
from contextlib import contextmanager
from statistics import fmean

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.reports import (
    CATEGORIES,
    MARKUP,
    SHOWN,
    plant_finding,
    saved_rows,
    write_run,
    write_trl_log,
)

from glassloop.metrics import logbook, trajectories
from glassloop.metrics.report import runs
from glassloop.metrics.report.page import write_report
from glassloop.scripts.cli import main

pytestmark = pytest.mark.slow
GREEN, RED = "rgb(29, 122, 70)", "rgb(192, 43, 43)"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = write_run(tmp_path_factory.mktemp("report") / "<b>first", 16)
    plant_finding(folder, 5)
    write_report([folder])
    return folder


@pytest.fixture(scope="module")
def visit():
    """Opens a report. Any error or request of the page fails the test."""
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed: run `make chromium`")
    from playwright.sync_api import sync_playwright

    @contextmanager
    def opened(folder, view="", **device):
        with browser.new_context(offline=True, **device) as context:
            page = context.new_page()
            page.trouble = trouble = []
            page.set_default_timeout(20_000)
            page.on("pageerror", lambda error: trouble.append(error))
            page.on("console", lambda said: said.type == "error" and trouble.append(said.text))
            page.on("request", lambda r: r.is_navigation_request() or trouble.append(r.url))
            page.goto((folder / "report.html").as_uri() + view)
            yield page
            assert trouble == []

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path)
        yield opened


@pytest.fixture(scope="module")
def shared_page(run, visit):
    with visit(run) as page:
        yield page


@pytest.fixture
def page(shared_page):
    """The shared page, in its first view."""
    shared_page.evaluate("location.hash = 'result'")
    yield shared_page
    assert shared_page.trouble == []


def chart(page, name):
    return page.locator(f"[id='chart-{name}']")


def drawn(box, what="plot.data"):
    box.evaluate("box => box.scrollIntoView()")
    return box.locator(".js-plotly-plot").evaluate(f"plot => {what}")


def lines_of(box, kind=None):
    traces = (trace for trace in drawn(box) if trace.get("meta") == kind)
    return {t["name"]: dict(zip(t["x"], t["y"], strict=True)) for t in traces}


def logged(run, key):
    return {row["step"]: row[key] for row in logbook.read_rows(run / logbook.NAME) if key in row}


def titles(page):
    return page.locator(".group .title strong").all_text_contents()


def steps_shown(page):
    return [title.partition(" · ")[0] for title in titles(page)]


def controls(page):
    script = "all => Object.fromEntries(all.map(control => [control.id, control.value]))"
    return page.locator("#trajectories [data-key]").evaluate_all(script)


def on_screen(page, box):
    return box.is_visible() and 0 <= box.bounding_box()["y"] < page.viewport_size["height"]


def test_it_opens_with_the_result_then_findings_then_settings(page, run):
    sections = page.locator("main > section").evaluate_all("all => all.map(each => each.id)")
    assert sections[:3] == ["result", "findings", "settings"]
    values = logged(run, "val-aux/sums/plain/acc/mean@4")
    best = max(values, key=values.get)
    cells = page.locator(".results tr", has_text="plain").last.locator("td").all_text_contents()
    assert cells[:2] == [f"{values[0]:.3f} step 0", f"{values[best]:.3f} step {best:.0f}"]
    assert cells[2].startswith(f"{values[16]:.3f} ±") and cells[2].endswith("step 16")
    whole = lines_of(page.locator("#result-chart"))["sums"]
    assert whole == pytest.approx(logged(run, "val-core/sums/acc/mean@4"))
    assert "model.name=made-up" in page.locator("#notable li").all_text_contents()


@pytest.mark.parametrize(
    ("words", "wanted", "unwanted"),
    [
        ("clipping", "policy_shift/pg_clipfrac", "optimization/entropy"),
        ("validation", "val/acc/mean@4", "reward/accuracy"),
        ("kl divergence", "policy_shift/ppo_kl", "rollout_corr/chi2_token"),
        ("kl divergence", "grpo_loss/kl_divergence_mean", "optimization/entropy"),
        ("actor/grad_norm", "optimization/grad_norm", "actor/entropy"),
        ("actor/pg_clipfrac", "policy_shift/pg_clipfrac", "actor/entropy"),
        ("truncation", "response_stats/truncated_frac", "optimization/entropy"),
        ("ZLIB shrinks", "response_stats/repetition_frac", "response_stats/loop_frac"),
    ],
)
def test_the_search_finds_metrics_by_word_section_or_alias(page, words, wanted, unwanted):
    page.fill("#search", words)
    assert chart(page, wanted).is_visible() and not page.locator("#no-match").is_visible()
    assert chart(page, unwanted).count() == 1 and not chart(page, unwanted).is_visible()


def test_a_search_without_matches_says_so_and_a_link_ends_it(page):
    page.fill("#search", "no such words")
    assert page.locator("#no-match").is_visible()
    page.click("nav >> text=Findings")
    assert page.input_value("#search") == "" and on_screen(page, page.locator("#findings"))


def test_after_back_the_step_and_its_cards_agree(page):
    page.select_option("#step", "8")
    page.goto("about:blank")
    page.go_back()
    assert page.input_value("#step") == "8" and set(steps_shown(page)) == {"Step 8"}


def test_a_reload_and_a_chart_s_address_give_the_same_view(page):
    page.select_option("#step", "3")
    page.select_option("#correctness", "false")
    page.select_option("#sort", "longest")
    page.fill("#text", "think")
    chart(page, "optimization/entropy").locator("summary").click()
    page.click("#more-reward > summary")
    chart(page, "reward/accuracy").locator("summary").click()
    chart(page, "reward/accuracy").locator("select").select_option("category")
    area = chart(page, "reward/accuracy").locator(".nsewdrag")
    area.hover()
    corner = area.bounding_box()
    page.mouse.down()
    page.mouse.move(corner["x"] + 20, corner["y"] + 20, steps=2)
    page.mouse.up()
    page.wait_for_function("() => location.hash.includes('zoom')")

    def view_of(page):
        box = chart(page, "reward/accuracy")
        assert on_screen(page, box)
        opened = page.locator("details[open]").evaluate_all("all => all.map(each => each.id)")
        zoom = [round(edge, 2) for edge in drawn(box, "plot.layout.xaxis.range")]
        return opened, controls(page), titles(page), list(lines_of(box)), zoom

    before = view_of(page)
    assert "chart-optimization/entropy" not in before[0] and len(before[3]) == 3
    page.reload()
    assert view_of(page) == before
    page.goto(f"{page.url.partition('#')[0]}#chart-actor/entropy")
    box = chart(page, "actor/entropy")
    assert on_screen(page, box) and len(lines_of(box)[""]) == 16


def follow_all_evidence(page, findings):
    """Returns the number of links."""
    for finding in findings.all():
        step, advice = int(finding.get_attribute("data-step")), finding.locator(".advice")
        for link in finding.locator(".evidence a").all():
            link.dispatch_event("click")
            box = page.locator(".chart.linked")
            assert on_screen(page, box)
            shapes = drawn(box, "plot.layout.shapes")
            assert [shape["x0"] for shape in shapes if shape.get("label", {}).get("text")] == [step]
            label = box.locator(".shape-label-text", has_text=f"step {step}").bounding_box()
            area = box.locator(".nsewdrag").bounding_box()
            assert -1 < label["x"] - area["x"] < area["width"] - label["width"] + 1
            said = " ".join(box.locator(".advice").all_text_contents())
            assert advice.text_content() in said and "Healthy" not in said
    return findings.locator(".evidence a").count()


def test_every_evidence_link_leads_to_a_marked_step_and_the_finding_s_advice(page):
    assert follow_all_evidence(page, page.locator(".finding")) >= 8


def test_a_built_in_finding_s_examples_lead_to_cards_that_show_it(page):
    links = page.locator(".finding", has_text="truncation").first.locator(".examples a").all()
    assert len(links) == 3
    for link in links:
        link.click()
        card = page.locator(".cited")
        assert on_screen(page, card) and "truncated" in card.locator(".facts").text_content()


def test_a_finding_gives_its_time_and_leads_to_its_split_and_its_example(page, run):
    finding = page.locator(".finding", has_text="wobbles")
    said = finding.locator(".when").text_content()
    assert said == "at step 5 (since step 3, passed by step 8)"
    assert finding.locator(".evidence a").count() == 4  # One of its five keys is not logged.
    finding.get_by_text("reward/plain/accuracy before").click()
    box = chart(page, "reward/accuracy")
    assert lines_of(box)["plain"] == pytest.approx(logged(run, "reward/plain/accuracy"))
    assert drawn(box, "plot.layout.shapes.map(({x0, x1}) => [x0, x1])")[-1] == [3, 8]
    page.select_option("#truncation", "false")
    finding.locator(".examples a").click()
    row = [row for row in saved_rows(run) if row["step"] == 5][-1]
    card = page.locator(".cited")
    assert on_screen(page, card) and card.locator(".turn").text_content() == row["response"]
    page.go_back()
    assert on_screen(page, finding) and page.input_value("#truncation") == "false"


def test_a_chart_s_meaning_is_a_sentence_that_stands_alone(page):
    meanings = page.locator(".metrics .meaning").all_text_contents()
    assert len(meanings) > 100
    for meaning in meanings:
        assert meaning[0] == meaning[0].upper() and meaning[-1] == "." and len(meaning) > 15
    assert not [text for text in page.locator(".advice").all_text_contents() if "](" in text]
    best = chart(page, "val/acc/best@2/std").locator(".meaning").text_content()
    assert best.startswith("The standard deviation of the accuracy of the best of 2 draws")


def test_correct_is_green_on_charts_as_on_cards(page, run):
    box = chart(page, "response_stats/response_len")
    for name, part in (("all", ""), ("correct", "correct/"), ("incorrect", "incorrect/")):
        values = logged(run, f"response_stats/{part}response_len")
        assert lines_of(box)[name] == pytest.approx(values)
    strokes = box.locator(".scatterlayer .js-line").evaluate_all("a => a.map(l => l.style.stroke)")
    colours = dict(zip(lines_of(box), strokes, strict=True))
    for name, tone, colour in (("correct", "right", GREEN), ("incorrect", "wrong", RED)):
        card = page.locator(f".sample.{tone}").first
        assert colours[name] == colour == card.evaluate("c => getComputedStyle(c).borderTopColor")
    box.locator("select").select_option("category")
    assert sorted(box.locator(".legendtext").all_text_contents()) == sorted(["all", *CATEGORIES])
    assert box.locator("svg a").count() == 0


def test_an_episode_s_length_is_the_model_s_tokens_and_its_parts_are_shown(page, run):
    card, row = page.locator(".sample").first, saved_rows(run)[-40]
    assert len(row["response_ids"]) == 46
    assert "24 tokens (and 22 from the environment)" in card.locator(".facts").text_content()
    assert card.locator(".turn").count() == 2
    assert card.locator(".reply").text_content() == "<result> 42 </result> "
    parts = [f"{name} {score:g}" for name, score in row["reward_parts"]]
    assert card.locator(".parts code").all_text_contents() == parts


def test_filters_search_and_sort_choose_what_the_files_hold(page, run):
    page.select_option("#step", "2")
    assert page.locator(".group").count() == 8
    page.click("#more")
    assert page.locator(".sample").count() == 40
    page.select_option("#step", "training")
    page.select_option("#category", label="plain")
    page.select_option("#correctness", label="incorrect")
    page.select_option("#truncation", label="truncated")
    page.fill("#text", ". 1")
    page.select_option("#sort", "longest")
    rows = [row for row in saved_rows(run) if row["category"] == "plain" and not row["correct"]]
    texts = [r["response"] for r in rows if r["finish_reason"] == "length"]
    texts = [text for text in texts if ". 1" in text]
    assert page.text_content("#matching").startswith(f"{len(texts)} samples")
    firsts = [len(text) for text in page.locator(".sample:first-child .turn").all_text_contents()]
    assert firsts == sorted(firsts, reverse=True) and firsts[0] == max(map(len, texts))


def test_a_listed_prompt_leads_to_its_responses_at_every_step(page, run):
    page.select_option("#set", "training")
    page.click("[data-trend='never solved']")
    assert page.text_content("[data-trend='never solved'] strong") == "4"
    page.locator("#prompt-list li", has_text="What is 15 + 15?").locator("a").click()
    rows = [row for row in saved_rows(run) if "15 + 15" in row["prompt"]]
    steps = [f"Step {step}" for step in sorted({row["step"] for row in rows})]
    assert steps_shown(page) == steps[:8] and on_screen(page, page.locator("#followed"))
    assert f"row 1 of more/sums, at {len(steps)} of its {len(steps)} steps" in page.text_content(
        "#followed"
    )


def test_tokens_are_shaded_and_all_text_stays_text(page):
    card = page.locator(".group").nth(1).locator(".sample").first
    assert card.locator(".turn").text_content() == SHOWN
    assert card.locator("span").nth(3).get_attribute("title") == "entropy 0.75"
    page.select_option("#shade", "mismatch")
    assert card.locator("span").nth(3).get_attribute("title") == "mismatch 0.000977"
    assert page.locator("#shade option[value=gap]").evaluate("option => option.disabled")
    page.click("[data-trend='newly solved']")
    page.locator("#prompt-list li", has_text="onerror").locator("a").click()
    assert page.locator(".group > pre").nth(1).text_content() == f"Answer: {SHOWN}"
    assert MARKUP in page.locator(".finding", has_text="wobbles").text_content()
    page.evaluate("text => location.hash = new URLSearchParams({prompt: text, step: text})", MARKUP)
    assert page.locator("img, b, [href$='x.html']").count() == 0 and "<b>first" in page.title()


def test_several_runs_are_compared_and_the_view_stays_when_the_run_changes(run, visit, tmp_path):
    killed = write_run(tmp_path / "killed", 4, "train.lr=3e-5", seed=9)
    log = killed / "metrics.jsonl"
    log.write_bytes(log.read_bytes()[:-200])
    (killed / "trajectories" / "step_000003.parquet").write_bytes(b"PAR1 and no more")
    assert main(["report", str(killed), str(run), str(write_trl_log(tmp_path / "trl.json"))]) == 0
    with visit(killed) as page:
        cells = page.locator(".results .source", has_text="more/sums").locator("td")
        last = logged(run, "val-core/more/sums/acc/mean@4")[16]
        assert cells.nth(1).text_content().startswith(f"{last:.3f}") and cells.count() == 3
        differing = page.locator("#notable tr code").all_text_contents()
        assert differing == ["train.lr", "3e-05", "1e-06", "–"]
        lines = lines_of(chart(page, "optimization/grad_norm"))
        assert [len(line) for line in lines.values()] == [3, 16, 40]
        assert "unreadable: step 3" in page.text_content("#left-out")

        for name, value in (("step", "2"), ("category", '"plain"'), ("correctness", "false")):
            page.select_option(f"#{name}", value)
        before, cards = controls(page), titles(page)
        page.select_option("#run", "1")
        assert controls(page) == before | {"run": "1"} and titles(page) != cards
        assert all(t.startswith("Step 2 ") and "plain" in t for t in titles(page))
        page.select_option("#step", "12")
        page.select_option("#run", "0")
        assert "no step 12" in page.text_content("#matching") and controls(page)["step"] == "4"
        page.select_option("#run", "1")
        assert set(steps_shown(page)) == {"Step 12"}

        assert follow_all_evidence(page, page.locator(".finding[data-run='2']")) >= 2
        page.set_viewport_size({"width": 360, "height": 700})
        page.emulate_media(color_scheme="dark")
        page.wait_for_function("() => document.documentElement.scrollWidth <= 360")


def test_on_a_phone_a_swipe_scrolls_and_a_tap_shows_a_token_s_value(run, visit):
    phone = {"viewport": {"width": 390, "height": 700}, "has_touch": True, "is_mobile": True}
    with visit(run, "#at=chart-actor/entropy", **phone) as page:
        box = chart(page, "actor/entropy")
        assert on_screen(page, box)  # The address has opened this chart, which starts closed.
        box.locator(".nsewdrag").tap()
        box.locator(".hoverlayer text").first.wait_for()
        page.locator(".sample span[title]").nth(3).tap()
        assert page.text_content("#tip") == "entropy 0.75" and on_screen(page, page.locator("#tip"))
        # The swipe comes last, since a tap while the page still glides would only stop it.
        zoom, top = drawn(box, "plot.layout.yaxis.range"), page.evaluate("scrollY")
        area, device = box.locator(".nsewdrag").bounding_box(), page.context.new_cdp_session(page)
        x, y = area["x"] + 100, area["y"] + area["height"] - 10
        for kind, up in (("Start", 0), ("Move", 40), ("Move", 80), ("Move", 120), ("End", None)):
            points = [] if up is None else [{"x": x + up / 4, "y": y - up}]
            device.send("Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": points})
        page.wait_for_function(f"() => scrollY > {top + 50}")
        assert drawn(box, "plot.layout.yaxis.range") == zoom
        assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_a_thinned_long_run_keeps_its_result_and_its_example(run, visit, tmp_path, monkeypatch):
    folder = shutil.copytree(run, tmp_path / "long")
    rows = [
        {"step": step, "format_version": 1, "training/global_step": step}
        | {"reward/raw_reward": step / 600, "reward/plain/raw_reward": step / 600}
        | ({"val-core/sums/acc/mean@4": 0.9 if step == 302 else 0.5} if step % 2 == 0 else {})
        for step in range(1, 601)
    ]
    (folder / logbook.NAME).write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    for step in range(17, 61):
        shutil.copy(*(trajectories.step_path(folder, n, False) for n in (16, step)))
    monkeypatch.setattr(runs, "CURVE_BYTES", 6_000)
    monkeypatch.setattr(runs, "SAMPLE_BYTES", 150_000)
    write_report([folder])
    with visit(folder) as page:
        assert "0.900 step 302" in page.locator(".results .source").first.text_content()
        assert "is the mean of" in page.text_content(".thinned")
        assert 50 < len(lines_of(chart(page, "reward/raw_reward"))["all"]) < 600
        box = page.locator("#result-chart")
        points, means = (list(lines_of(box, kind)["sums"].values()) for kind in (None, "mean"))
        assert len(points) == 200 and "7-point mean" in box.text_content()
        assert means == pytest.approx([fmean(points[max(n - 3, 0) : n + 4]) for n in range(200)])
        assert max(points) > max(means) > 0.5
        assert "of 2,640 trajectories are here" in page.text_content("#left-out")
        assert "of 10 groups" in page.locator("#step option:checked").text_content()
        page.select_option("#set", "training")
        assert "Only 60 of 600 steps" in page.text_content("#coverage")
        page.locator("#prompt-list a").first.click()
        assert len(titles(page)) >= 2 and "--instance" in page.text_content("#followed")
        page.locator(".finding", has_text="wobbles").locator(".examples a").click()
        assert on_screen(page, page.locator(".cited"))


def test_a_live_run_opens_at_any_moment_and_keeps_the_view_as_it_grows(run, visit, tmp_path):
    folder = shutil.copytree(run, tmp_path / "live", ignore=shutil.ignore_patterns("step_*"))
    lines = (run / logbook.NAME).read_text().splitlines(keepends=True)

    def grow_to(count):
        (folder / logbook.NAME).write_text("".join(lines[:count]) + lines[count][:50])
        for row in map(json.loads, lines[:count]):
            place = row["step"], logbook.is_validation(row)
            shutil.copy(*(trajectories.step_path(each, *place) for each in (run, folder)))
        write_report([folder])

    grow_to(0)
    with visit(folder) as page:
        assert page.text_content("#left-out") == "There are no trajectories."
        assert "No validation or reward is logged yet." in page.text_content("#result")
        grow_to(5)
        page.reload()
        assert "to step 4 of 16" in page.text_content("h1") and controls(page)["step"] == "4"
        page.select_option("#step", "validation-0")
        grow_to(12)
        page.reload()
        assert set(steps_shown(page)) == {"Validation at step 0"}
        assert "step 8" in page.locator(".results .source td").nth(2).text_content()


def test_an_agents_segments_are_one_column_in_the_order_of_their_turns(visit, tmp_path):
    folder = write_run(tmp_path / "run", 1)
    table = pq.read_table(path := folder / "trajectories/step_000001.parquet")
    first, helper = table.to_pylist()[:2]
    first["turn"] = [2 * turn for turn in first["turn"]]
    helper |= {
        "repetition_id": 0,
        "segment": 1,
        "prompt": MARKUP,
        "turn": [1] * len(helper["turn"]),
    }
    pq.write_table(pa.Table.from_pylist([first, helper], table.schema), path)
    write_report([folder])
    with visit(folder) as page:
        assert page.locator(".sample").count() == 1
        assert page.locator(".turn").all_text_contents() == [
            "turn 0, segment 0Let me check<result> 42 </result> ",
            f"turn 1, segment 1{MARKUP}{helper['response']}",
            "turn 2, segment 0So it is 42.",
        ]
