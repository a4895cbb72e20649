"""The local page, in Chromium."""

import errno
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest

from sae.dashboards import page
from sae.dashboards.publish import publish
from sae.escaping import escape_control_characters
from sae.runs.evaluation import EvaluationRecord


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    with playwright.sync_playwright() as driver:
        path = shutil.which("chromium") or shutil.which("google-chrome") or driver.chromium.executable_path
        if not Path(path).exists():
            pytest.skip("needs Chromium")
        yield driver.chromium.launch(executable_path=path)


@pytest.fixture
def tab(browser):
    """A tab that must raise no error and request only `file:` URLs, whose names are in `tab.requested_files`."""
    tab = browser.new_page()
    tab.requested_files = []
    violations = []

    def record_request(request):
        if request.url.startswith("file:"):
            tab.requested_files.append(Path(request.url).name)
        else:
            violations.append(request.url)

    tab.on("pageerror", lambda error: violations.append(error))
    tab.on("request", record_request)
    yield tab
    tab.close()
    assert not violations


@pytest.fixture
def open_tab(indexed_scope, tab):
    """A tab that has loaded the page and its feature list."""
    tab.goto(publish(indexed_scope).as_uri())
    tab.wait_for_selector(".row")
    return tab


def wait_for_feature(tab, id):
    tab.wait_for_selector(f"h2:text-is('Feature {id}')")


def get_listed_ids(tab):
    return [int(text) for text in tab.locator(".row small span:first-child").all_inner_texts()]


def test_a_copied_page_matches_the_python_api_and_loads_one_shard(indexed_scope, tab, tmp_path):
    copied_directory = shutil.copytree(publish(indexed_scope).parent, tmp_path / "static host")
    feature = max(list(indexed_scope.features)[96:], key=lambda feature: len(feature.sampled_examples))
    tab.goto(f"{(copied_directory / 'index.html').as_uri()}#{feature.id}")
    wait_for_feature(tab, feature.id)
    assert [name for name in tab.requested_files if name[0].isdigit()] == ["2.js"]

    examples = feature.top_examples + feature.sampled_examples
    example_texts = tab.locator(".example").evaluate_all(
        "rows => rows.map(row => row.children[1].textContent + row.lastChild.textContent)"
    )
    assert example_texts == [escape_control_characters(example.text) for example in examples]
    focus_values = tab.locator(".focus").evaluate_all("marks => marks.map(mark => Number(mark.title))")
    assert focus_values == pytest.approx([example.activation for example in examples], rel=0.01)
    token_pairs = feature.top_tokens + feature.promoted_tokens + feature.suppressed_tokens
    bar_values = [float(text) for text in tab.locator(".bar small").all_inner_texts()]
    assert bar_values == pytest.approx([value for _, value in token_pairs], rel=0.01)
    assert tab.locator("rect").count() == len(feature.histogram[0])
    tab.locator(".neighbour").first.click()
    wait_for_feature(tab, feature.neighbours[0][0])


def test_corpus_text_is_never_parsed_as_html(indexed_scope, open_tab, markup_texts):
    wait_for_feature(open_tab, indexed_scope.features.suggested_ids[0])
    open_tab.evaluate(
        "async () => { for (let id = 0; id < manifest.width; id++) "
        "mainPanel.append(...(await renderFeature(id)).flat()) }"
    )
    page_text = open_tab.text_content("main")
    assert all(escape_control_characters(text) in page_text for text in markup_texts)
    assert "never fired" in page_text
    assert open_tab.locator("#injected, img").count() == 0
    assert open_tab.inner_text("h1") == "<i id=injected> é"


def test_the_keyboard_navigates_searches_and_scrolls(indexed_scope, open_tab):
    suggested_ids = indexed_scope.features.suggested_ids
    open_tab.keyboard.press("j")
    wait_for_feature(open_tab, suggested_ids[1])
    open_tab.keyboard.press("ArrowLeft")
    wait_for_feature(open_tab, suggested_ids[0])
    open_tab.keyboard.press("/")
    open_tab.keyboard.type("101")
    open_tab.keyboard.press("Enter")
    wait_for_feature(open_tab, 101)
    open_tab.set_viewport_size({"width": 1280, "height": 300})
    open_tab.keyboard.press("PageDown")
    open_tab.wait_for_function("mainPanel.scrollTop > 0")


def test_search_filters_and_sorts_the_list(indexed_scope, open_tab):
    index = indexed_scope.features
    matches = [feature for feature in index if any("猫" in text for text, _ in feature.top_tokens)]
    open_tab.fill("#query", "e 猫")  # the rarer word dominates
    assert index[get_listed_ids(open_tab)[0]] in matches
    open_tab.fill("#query", "猫")
    assert open_tab.inner_text("#matches") == f"{len(matches)} features"
    assert index[get_listed_ids(open_tab)[0]] in matches
    open_tab.select_option("#sort", "dense")
    listed_ids = get_listed_ids(open_tab)
    expected_counts = sorted((feature.count for feature in matches), reverse=True)
    assert index.counts[listed_ids].tolist() == expected_counts[: len(listed_ids)]


def test_the_theme_follows_the_system_until_it_is_toggled(open_tab):
    background_expression = "getComputedStyle(document.body).backgroundColor"
    light_background = open_tab.evaluate(background_expression)
    open_tab.emulate_media(color_scheme="dark")
    assert open_tab.evaluate(background_expression) != light_background
    open_tab.click("#theme")
    assert open_tab.evaluate(background_expression) == light_background


def test_the_overview_and_an_unknown_id_render(open_tab):
    url = open_tab.url
    open_tab.click("text=Overview")
    open_tab.wait_for_selector(".metrics b:text-is('12.5')")
    assert open_tab.locator("svg path").count() == 2
    assert open_tab.locator("rect").count() == 40
    open_tab.goto(f"{url}#128")
    open_tab.wait_for_selector("text=There is no feature 128")


def test_a_narrow_screen_shows_one_panel_without_overflow(open_tab):
    open_tab.set_viewport_size({"width": 360, "height": 700})
    open_tab.click("nav >> text=Features")
    open_tab.locator(".row").first.click()
    open_tab.wait_for_selector(".example")
    assert open_tab.evaluate("mainPanel.scrollWidth <= innerWidth")
    assert not open_tab.is_visible("aside")


def test_a_page_is_replaced_atomically(indexed_scope, corpus, monkeypatch):
    page_directory = publish(indexed_scope).parent
    original_contents = {path: path.read_bytes() for path in page_directory.rglob("*.*")}
    indexed_scope.index(corpus, 300, overwrite=True)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(page, "save", Mock(side_effect=[b"", b"", OSError(errno.ENOSPC, "No space left on device")]))
        publish(indexed_scope)
    assert all(path.read_bytes() == content for path, content in original_contents.items())
    publish(indexed_scope)
    assert [path.name[-16:] for path in page_directory.glob("data-*")] == [indexed_scope.features.fingerprint]


def test_shards_of_an_older_data_layout_are_replaced(indexed_scope, tab):
    index = indexed_scope.features
    old_directory = indexed_scope.run / "dashboard" / f"data-1-{index.fingerprint}"
    old_directory.mkdir(parents=True)
    (old_directory / "0.js").write_text('deliver("0","")')
    tab.goto(f"{publish(indexed_scope).as_uri()}#0")
    wait_for_feature(tab, 0)
    assert not old_directory.exists()


def test_a_truncated_shard_is_named_in_the_page_and_then_rewritten(indexed_scope, browser):
    page_path = publish(indexed_scope)
    (shard_path,) = page_path.parent.glob("data-*/1.js")
    complete_bytes = shard_path.read_bytes()
    shard_path.write_bytes(complete_bytes[:999])
    with browser.new_page() as tab:
        tab.goto(f"{page_path.as_uri()}#50")
        assert "sae features" in tab.wait_for_selector("text=1.js is missing or damaged").inner_text()
    for byte_count in (0, 999, -1):
        shard_path.write_bytes(complete_bytes[:byte_count])
        publish(indexed_scope)
        assert shard_path.read_bytes() == complete_bytes


@pytest.mark.parametrize(("held_out", "title"), [(True, "Held-out evaluation"), (False, "Evaluation")])
def test_the_overview_says_held_out_only_of_held_out_figures(indexed_scope, tab, monkeypatch, held_out, title):
    evaluation = {"l0": 3.0, "dead_fraction": 0.25, "tokens": 900, "held_out": held_out, "data": "/private/notes.txt"}
    evaluation |= {"explained_variance": 0.76, "explained_variance_all": 0.92, "outlier_fraction": 0.017}
    evaluation |= {"delta_ce": 1.0, "delta_ce_low": 0.5, "delta_ce_high": 2.0, "delta_ce_median": 0.6}
    monkeypatch.setattr(page.RunDirectory, "read_evaluation", lambda _: evaluation)
    page_path = publish(indexed_scope)
    tab.goto(f"{page_path.as_uri()}#overview")
    tab.wait_for_selector(f"h2:text-is('{title}')")
    for note in ("never fired in 900 tokens", "92% with the 1.7% outlier tokens", "interval 0.5 to 2, median 0.6"):
        assert note in tab.inner_text("main")
    assert "notes.txt" not in page_path.read_text(encoding="utf-8")


def test_the_overview_leads_with_the_held_out_figures(indexed_scope, tab):
    held_out = EvaluationRecord({"explained_variance": 0.61, "tokens": 100}, held_out=True)
    other = EvaluationRecord({"explained_variance_all": 0.93, "tokens": 900}, data="/private/notes.txt")
    for record in (held_out, other):
        indexed_scope.run_directory.write_evaluation(record, indexed_scope.sae, overwrite=True)
    tab.goto(f"{publish(indexed_scope).as_uri()}#overview")
    tab.wait_for_selector("h2:text-is('Evaluation on notes.txt')")
    assert tab.locator("main h2").first.inner_text() == "Held-out evaluation"
    assert tab.locator(".metrics .card b").all_inner_texts() == ["61%", "93%"]
    assert "with outlier tokens" in tab.locator(".metrics .card").last.inner_text()


def test_the_overview_omits_the_figures_of_other_weights(indexed_scope, corpus, tab):
    indexed_scope.evaluate(corpus, 1000)
    indexed_scope.sae.b_enc += 0.1
    indexed_scope.sae.save(indexed_scope.run)
    indexed_scope.index(corpus, 300)
    tab.goto(f"{publish(indexed_scope).as_uri()}#overview")
    tab.wait_for_selector("text=not measured yet")
    assert tab.locator(".metrics .card").count() == 0


def test_marks_are_shown_in_the_list_and_in_the_title(indexed_scope, tab):
    index = indexed_scope.features
    id = index.suggested_ids[0]
    index.is_outlier[id] = True
    tab.goto(f"{page.write_page(index).as_uri()}#{id}")
    tab.wait_for_selector(".title >> text=mostly on outlier tokens")
    assert "[outlier]" in tab.inner_text(f".row[href='#{id}']")
