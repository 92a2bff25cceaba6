"""Pictures, transfers and the lessons' downloads."""

import json
import re

import pytest
from built_site import OPEN_FOLDS, PAGES, SITE
from playwright.sync_api import expect

SCREEN = {"width": 390, "height": 844}
TEXTS = {path: (SITE / path).read_text(encoding="utf-8") for path in PAGES}
WITH_PICTURES = [path for path in PAGES if 'role="img"' in TEXTS[path]]
WITH_TRANSFERS = [
    path for path in PAGES if re.search(r'"go[^>]*>.*: [\d,]+ bytes\n?</span>', TEXTS[path])
]
LESSONS = [path for path in PAGES if path.startswith("tutorials/") and "index" not in path]

# What lies outside the screen or outside its picture, and words that have shrunk too far.
FIND_CUT_OFF = """() => [...document.querySelectorAll('article svg[role="img"]')].flatMap((svg) => {
    const frame = svg.getBoundingClientRect();
    const isInside = (box) => box.left >= frame.left - 2 && box.right <= frame.right + 2
        && box.top >= frame.top - 2 && box.bottom <= frame.bottom + 2;
    const parts = [...svg.querySelectorAll("text, rect, path")];
    const cut = parts.filter((part) => !isInside(part.getBoundingClientRect()));
    const fontSize = 13 * svg.getScreenCTM().a;
    return [
        ...cut.map((part) => part.outerHTML),
        ...(frame.left < 0 || frame.right > innerWidth ? [`${frame.width} pixels wide`] : []),
        ...(fontSize < 8 ? [`a font of ${fontSize} pixels`] : []),
    ];
})"""
# For each line of output that ends in a transfer's bytes, whether all of it is on the screen.
SEE_TRANSFERS = r"""() => [...document.querySelectorAll("article .go")]
    .filter((line) => /: [\d,]+ bytes\n?$/.test(line.textContent))
    .map((line) => line.getBoundingClientRect().right <= innerWidth)"""


@pytest.mark.parametrize("path", WITH_PICTURES)
def test_no_picture_is_cut_off_on_a_phone(page, path):
    page.set_viewport_size(SCREEN)
    page.goto(path)
    page.evaluate(OPEN_FOLDS)
    assert page.evaluate(FIND_CUT_OFF) == []


@pytest.mark.parametrize("path", WITH_TRANSFERS)
def test_the_bytes_of_a_transfer_are_in_view_on_a_phone(page, path):
    page.set_viewport_size(SCREEN)
    page.goto(path)
    page.evaluate(OPEN_FOLDS)
    assert set(page.evaluate(SEE_TRANSFERS)) == {True}


def test_these_tests_reach_the_front_page_and_the_course():
    assert {"index.html", *LESSONS} - set(WITH_PICTURES) == {"tutorials/choosing.html"}
    assert "tutorials/grids.html" in WITH_TRANSFERS


@pytest.mark.parametrize("path", WITH_PICTURES)
def test_a_search_hit_inside_a_picture_is_highlighted(page, problems, path):
    word = "loss" if path == "examples/index.html" else "rank"
    page.goto(f"{path}?highlight={word}")
    expect(page.locator("article svg rect.highlighted").first).to_be_attached()
    assert problems == []


def test_a_product_reads_as_an_equation(page):
    page.goto("tutorials/operators.html")
    parts = page.locator("div.picture").first.locator("svg, .sign").all()
    assert [part.text_content()[0] for part in parts] == ["x", "@", "w", "=", "y"]
    boxes = [part.bounding_box() for part in parts]
    assert [box["x"] for box in boxes] == sorted(box["x"] for box in boxes)
    middles = [box["y"] + box["height"] / 2 for box in boxes]
    assert max(middles) - min(middles) < 5


def test_each_collective_is_drawn_with_its_messages(page):
    page.goto("tutorials/conversions.html")
    for name in "all-to-all", "all-gather", "reduce-scatter", "all-reduce":
        picture = page.locator("article svg").filter(has_text=f"{name}:")
        expect(picture.locator("path")).to_have_count(2)


@pytest.mark.parametrize("path", LESSONS)
def test_a_lesson_downloads_as_a_notebook_and_a_script(page, path):
    page.goto(path)
    files = []
    for kind in "notebook", "script":
        with page.expect_download() as download:
            page.locator("p.downloads").get_by_role("link", name=kind).click()
        files.append(download.value.path().read_text(encoding="utf-8"))
    notebook, script = files
    assert "%ranks" in "".join(json.loads(notebook)["cells"][0]["source"])
    compile(script, path, "exec")
    assert script.count("\ngrade(") == page.locator("div.exercise").count() >= 2
