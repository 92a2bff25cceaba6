"""The extensions in docs/_ext, on small sites. tests/browser tries the real one."""

from pathlib import Path

import pytest
from documents import sphinx_build

HOST_VARIABLES = "GITHUB_REPOSITORY", "GITHUB_SERVER_URL", "READTHEDOCS_GIT_CLONE_URL"
REPOSITORY = ".. repository::\n\n   Use a checkout.\n"


@pytest.fixture
def build(tmp_path, monkeypatch):
    """A function that builds a page, and returns its HTML and the warnings."""
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "docs" / "_ext")
    for name in HOST_VARIABLES:
        monkeypatch.delenv(name, raising=False)

    def built(text, *extensions):
        (tmp_path / "index.rst").write_text(f"Page\n====\n\n{text}")
        site = tmp_path / "site"
        warnings = sphinx_build(tmp_path, site, extensions=list(extensions), html_theme="basic")
        return (site / "index.html").read_text(encoding="utf-8"), warnings

    return built


def test_the_repository_of_github_actions_is_offered(build, monkeypatch):
    monkeypatch.setenv("GITHUB_SERVER_URL", "https://example.org")
    monkeypatch.setenv("GITHUB_REPOSITORY", "some_/tensors_")
    page, warnings = build(REPOSITORY, "installing")
    assert 'href="https://example.org/some_/tensors_"' in page
    assert "git+https://example.org/some_/tensors_\n" in page
    assert "Use a checkout." not in page
    assert warnings == ""


@pytest.mark.parametrize(
    ("clone_url", "shown"),
    [
        ("https://example.org/a/b.git", "https://example.org/a/b"),
        ("https://example.org:8443/a/b/c/", "https://example.org:8443/a/b/c"),
        ("git@example.org:a/b.git", "https://example.org/a/b"),
        ("ssh://git@example.org:2222/a/b.git", "https://example.org/a/b"),
        ("https://secret:secret@example.org/a/b", "https://example.org/a/b"),
        ("https://me:secret@secret@example.org/a/b", "https://example.org/a/b"),
        ("https://example.org/a/b?token=secret#secret", "https://example.org/a/b"),
        ("secret:secret@example.org:a/b", "https://example.org/a/b"),
        ("https://secret/secret@example.org/a/b", None),
        ("https://secret:1/secret?@example.org/a/b", None),
        ("https://me:secret/@example.org/a/b", None),
        ("https://example.org/a/<b>secret</b>", None),
        ("https://example.org/a/b; echo secret", None),
        ("javascript:secret()", None),
        ("file:///secret/b", None),
        ("/secret/b", None),
        ("", None),
    ],
)
def test_only_a_plain_web_address_reaches_the_page(build, monkeypatch, clone_url, shown):
    monkeypatch.setenv("READTHEDOCS_GIT_CLONE_URL", clone_url)
    page, warnings = build(REPOSITORY, "installing")
    assert (f'href="{shown}"' if shown else "Use a checkout.") in page
    assert "secret" not in page
    assert warnings == ""


def test_a_link_to_a_missing_file_is_a_warning(build):
    text = ":source:`_values/gone.py`"
    assert "_values/gone.py" in build(text, "sphinx.ext.viewcode", "source_links")[1]


@pytest.mark.parametrize(
    ("arguments", "warning"),
    [
        ("products", "lacks `.. signature-tables:: attention`"),
        ("product", "no file product.py"),
        ("products softmax", "no rule for softmax"),
    ],
)
def test_a_wrong_or_missing_family_of_operators_is_a_warning(build, arguments, warning):
    assert warning in build(f".. signature-tables:: {arguments}", "signature_tables")[1]
