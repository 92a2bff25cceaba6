"""Pages, search, links and copy buttons."""

import pytest
from built_site import PAGES, PHONE
from playwright.sync_api import expect

# Whatever is wider than the screen must be inside a box that scrolls by itself. Furo lets the whole
# article scroll sideways, which does not count.
FIND_OVERFLOW = """() => {
    const fits = (node) => node.getBoundingClientRect().right <= innerWidth + 1;
    const scrolls = (node) => ["auto", "scroll"].includes(getComputedStyle(node).overflowX);
    const isReachable = (node) => {
        const box = node.parentElement;
        return !box.matches("article") && ((scrolls(box) && fits(box)) || isReachable(box));
    };
    const wide = [...document.querySelectorAll("article *")]
        .filter((node) => !fits(node) && !isReachable(node))
        .map((node) => node.outerHTML.slice(0, 120));
    return document.documentElement.scrollWidth > innerWidth ? ["the page", ...wide] : wide;
}"""


def entry(page, name):
    page.goto("reference/tensor.html")
    return page.locator(f'dl:has(> dt[id="globaltensor.Tensor.{name}"])')


def copied(page, block):
    block.hover()
    block.locator("button.copybtn").click()
    expect(block.locator("button.success")).to_be_visible()
    return page.evaluate("navigator.clipboard.readText()").rstrip()


def style(locator, name):
    return locator.evaluate("(node, name) => getComputedStyle(node)[name]", name)


@pytest.mark.parametrize("path", PAGES)
def test_page_has_no_errors_and_fits_a_phone(page, problems, path):
    page.set_viewport_size(PHONE)
    assert page.goto(path).ok
    assert page.evaluate(FIND_OVERFLOW) == []
    assert problems == []


def test_search_finds_to_global(page, problems):
    page.goto("index.html")
    page.locator("input.sidebar-search").fill("to_global")
    page.keyboard.press("Enter")
    page.get_by_role("link", name="globaltensor.Tensor.to_global", exact=True).click()
    expect(page.locator("dt:target")).to_contain_text("Tensor.to_global(")
    assert problems == []


def test_notes_and_types_render(page):
    to_global = entry(page, "to_global")
    note = to_global.locator(".admonition.note").first
    expect(note.locator("li")).to_have_count(3)
    expect(note.locator("strong")).to_have_text("discards the data of the others")
    expect(to_global.locator('.field-list a[title="globaltensor.placement"]')).to_be_visible()


def test_source_links_lead_to_the_definition(page):
    page.goto("reference/tensor_attributes.html")
    page.locator('dt[id="globaltensor.placement.all"]').get_by_text("[source]").click()
    expect(page.locator(":target")).to_contain_text("def all(")


def test_copy_leaves_out_prompts_and_output(page):
    assert copied(page, entry(page, "__repr__").locator("div.highlight")).splitlines() == [
        "import globaltensor as flow",
        'x = flow.arange(3, placement=flow.placement.all("cpu"), sbp=flow.sbp.split(0))',
        "text = str(x)",
        "if flow.env.get_rank() == 0:",
        "    print(text)",
    ]


def test_copy_leaves_out_a_traceback(page):
    assert copied(page, entry(page, "to_consistent").locator("div.highlight")).splitlines() == [
        "import globaltensor as flow",
        'flow.ones(2).to_consistent(flow.placement.all("cpu"), flow.sbp.broadcast)',
    ]


def test_ranks_have_their_own_colours_in_both_themes(page):
    colours = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        example = entry(page, "to_local").locator("div.highlight")
        for text in ("[rank 0]", "[rank 1]", "tensor([3])"):
            colours.add(style(example.get_by_text(text), "color"))
    assert len(colours) == 6
