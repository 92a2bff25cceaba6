"""Pages, search, links, copy buttons, the wheel and the operators' tables."""

import email
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from built_site import OPEN_FOLDS, PAGES, PHONE
from playwright.sync_api import expect

import globaltensor as flow
from globaltensor._rules.tables import RULES
from globaltensor._tools.signatures import _table

SOURCE = Path(__file__).parents[2] / "src"
PYTHON = ":is(.highlight-default, .highlight-pycon, .highlight-python) > div.highlight"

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
    return page.evaluate("navigator.clipboard.readText()")


def search(page, query):
    """Return the links to all results."""
    page.goto("index.html")
    page.locator("input.sidebar-search").fill(query)
    page.keyboard.press("Enter")
    expect(page.locator(".search-summary")).to_contain_text("Search finished")
    return page.locator("ul.search > li > a")


def style(locator, name):
    return locator.evaluate("(node, name) => getComputedStyle(node)[name]", name)


@pytest.mark.parametrize("path", PAGES)
def test_page_has_no_errors_and_fits_a_phone(page, problems, path):
    page.set_viewport_size(PHONE)
    assert page.goto(path).ok
    assert page.evaluate(FIND_OVERFLOW) == []
    assert problems == []


@pytest.mark.parametrize(
    ("query", "anchor"),
    [
        ("to_global", "globaltensor.Tensor.to_global"),
        ("to_local", "globaltensor.Tensor.to_local"),
        ("all_gather", "globaltensor.comm.all_gather"),
        ("matmul", "globaltensor.matmul"),
        ("FSDP", "term-FSDP"),
        ("DDP", "term-DDP"),
        ("allreduce", "term-allreduce"),
        ("all-gather", "term-all-gather"),
        ("layer_norm", "layer_norm"),
        ("argmax", "argmax"),
    ],
)
def test_the_first_hit_of_a_search(page, query, anchor):
    search(page, query).first.click()
    expect(page.locator(":target")).to_have_id(anchor)
    expect(page.locator(":target")).to_be_in_viewport()


@pytest.mark.parametrize(
    ("query", "path"),
    [
        ("FSDP", "guides/torch_distributed.html"),
        ("DDP", "guides/torch_distributed.html"),
        ("allreduce", "concepts/layouts.html"),
        ("all_gather", "concepts/layouts.html"),
    ],
)
def test_search_finds_pages_that_spell_a_word_otherwise(page, problems, query, path):
    assert path in [link.get_attribute("href") for link in search(page, query).all()]
    assert problems == []


def test_notes_and_types_render(page):
    to_global = entry(page, "to_global")
    note = to_global.locator(".admonition.note").first
    expect(note.locator("li")).to_have_count(3)
    expect(note.locator("strong")).to_have_text("discards the data of the others")
    expect(to_global.locator('.field-list a[title="globaltensor.placement"]')).to_be_visible()


@pytest.mark.parametrize(
    ("path", "name", "code"),
    [
        ("tensor_attributes", "placement.all", "def all("),
        ("tensor", "Tensor.to_global", "agree_on_layout("),
        ("tensor", "Tensor.global_to_global", "relayout("),
        ("tensor", "Tensor.to_local", "def to_piece("),
        ("modules", "nn.Module.to_global", "def module_to_global("),
        ("factories", "zeros", "def made_global("),
        ("comm", "comm.all_to_all", "def collective("),
    ],
)
def test_source_links_lead_to_the_code_that_does_the_work(page, path, name, code):
    page.goto(f"reference/{path}.html")
    page.locator(f'dt[id="globaltensor.{name}"]').get_by_text("[source]").click()
    expect(page.locator(":target")).to_contain_text(code)
    expect(page.locator(":target .nf").first).to_be_in_viewport()


def test_each_file_of_the_reading_order_opens(page):
    page.goto("guides/architecture.html")
    names = page.locator("#reading-order code").all_inner_texts()
    links = page.locator("#reading-order li a")
    files = dict(links.evaluate_all("(links) => links.map((a) => [a.innerText, a.href])"))
    assert len(files) >= 20
    assert list(files) == [name for name in names if name.endswith(".py")]
    for name, url in files.items():
        page.goto(url)
        shown = page.locator("article pre").text_content().replace("[docs]", "")
        assert shown.split() == (SOURCE / "globaltensor" / name).read_text("utf-8").split()
        expect(page.locator("article pre .k").first).to_be_visible()


def test_copy_leaves_out_prompts_and_output(page):
    assert copied(page, entry(page, "__repr__").locator("div.highlight")).splitlines() == [
        "import globaltensor as flow",
        'x = flow.arange(3, placement=flow.placement.all("cpu"), sbp=flow.sbp.split(0))',
        "text = str(x)",
        "if flow.env.get_rank() == 0:",
        "    print(text)",
        "",
    ]


def test_copy_leaves_out_a_traceback(page):
    assert copied(page, entry(page, "to_consistent").locator("div.highlight")).splitlines() == [
        "import globaltensor as flow",
        'flow.ones(2).to_consistent(flow.placement.all("cpu"), flow.sbp.broadcast)',
        "",
    ]


@pytest.mark.parametrize("path", [path for path in PAGES if path.startswith("tutorials/")])
def test_the_blocks_of_a_lesson_can_be_pasted_in_a_row(page, path):
    page.goto(path)
    page.evaluate(OPEN_FOLDS)
    blocks = [copied(page, block) for block in page.locator(PYTHON).all()]
    assert blocks or path == "tutorials/index.html"
    assert [block for block in blocks if not block.endswith("\n\n")] == []
    compile("".join(blocks), path, "exec")


@pytest.mark.parametrize("command", ["repl", "run pasted.py"])
def test_a_block_that_ends_indented_can_be_followed_by_another(page, tmp_path, command):
    text = copied(page, entry(page, "__repr__").locator("div.highlight")) * 2
    (tmp_path / "pasted.py").write_text(text)
    program = [sys.executable, "-m", "globaltensor", *command.split()]
    done = subprocess.run(program, input=text, cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout.count("tensor([0, 1, 2]"), done.stderr) == (2, "")


def test_a_selection_is_copied_as_it_is_after_a_button_was_used(page):
    page.goto("install.html")
    command = copied(page, page.locator("#see-that-it-works .highlight-console > .highlight"))
    assert command == "globaltensor repl -n 2\n"
    page.get_by_text("about 5 GB").select_text()
    page.keyboard.press("ControlOrMeta+c")
    assert page.evaluate("navigator.clipboard.readText()") == "about 5 GB"


@pytest.fixture
def wheel(page, tmp_path):
    """The file that the install page offers."""
    page.goto("install.html")
    with page.expect_download() as download:
        page.locator("a.download").click()
    download.value.save_as(path := tmp_path / download.value.suggested_filename)
    return path


def test_the_command_on_the_page_installs_this_checkout(page, wheel):
    command = copied(page, page.locator("#install-the-package div.highlight").first)
    offline = ["--no-index", "--no-deps", "--no-compile", "--target", "installed"]
    program = [sys.executable, "-m", *shlex.split(command), *offline]
    subprocess.run(program, cwd=wheel.parent, check=True)

    def files(root):
        found = (path for kind in ("py", "css", "typed") for path in root.rglob(f"*.{kind}"))
        return {path.relative_to(root): path.read_bytes() for path in found}

    assert files(wheel.parent / "installed") == files(SOURCE)


def test_the_install_page_agrees_with_the_wheel(page, wheel):
    with zipfile.ZipFile(wheel) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("/METADATA"))
        metadata = email.message_from_bytes(archive.read(name))
    extras = page.locator("#extras td:first-child code").all_inner_texts()
    assert sorted(extras) == sorted(metadata.get_all("Provides-Extra"))
    python = metadata["Requires-Python"].removeprefix(">=")
    expect(page.locator("article")).to_contain_text(f"Python {python} or later")
    (torch,) = (each for each in metadata.get_all("Requires-Dist") if each.startswith("torch"))
    for bound in torch.removeprefix("torch").split(","):
        expect(page.locator("#choose-a-torch")).to_contain_text(bound)


def test_the_operators_page_is_short_and_begins_with_matmul(page):
    page.goto("reference/operators.html")
    assert page.evaluate("document.documentElement.scrollHeight") < 9000
    expect(page.locator(".signature-tables .rubric").first).to_have_text("matmul")
    assert [x for x in page.locator(".rubric:visible").all_inner_texts() if "backward" in x] == []
    ids = page.locator("[id]").evaluate_all("(nodes) => nodes.map((node) => node.id)")
    assert len(ids) == len(set(ids))


def test_the_operators_page_has_every_rule_as_signatures_prints_it(page, capsys):
    page.goto("reference/operators.html")
    tables = page.locator(".signature-tables .rubric code").evaluate_all(
        "(all) => all.map((x) => [x.textContent, x.closest('p').nextElementSibling.textContent])"
    )
    for name, table in tables:
        flow.signatures(name)
        assert capsys.readouterr().out == f"{table}\n"
    shown = "\n".join(table for _, table in tables)
    every = [_table(rule, rule.example_calls(op)[0]) for rule in RULES for op in rule.ops]
    assert [table for table in every if table not in shown] == []


@pytest.mark.parametrize(
    ("text", "anchor"),
    [("attention", "scaled_dot_product_attention"), ("conv2d", "conv2d"), ("topk", "topk")],
)
def test_a_name_leads_to_its_table_even_in_a_fold(page, text, anchor):
    page.set_viewport_size(PHONE)
    page.goto("reference/operators.html")
    page.locator(".operator-names").get_by_role("link", name=text, exact=True).click()
    expect(page.locator(f".rubric:has(#{anchor}:target) + pre")).to_be_in_viewport()


def test_the_operators_page_fits_a_phone_with_every_fold_open(page):
    page.set_viewport_size(PHONE)
    page.goto("reference/operators.html")
    page.evaluate(OPEN_FOLDS)
    assert page.evaluate(FIND_OVERFLOW) == []


def test_ranks_have_their_own_colours_in_both_themes(page):
    colours = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        example = entry(page, "to_local").locator("div.highlight")
        for text in ("[rank 0]", "[rank 1]", "tensor([3])"):
            colours.add(style(example.get_by_text(text), "color"))
    assert len(colours) == 6
