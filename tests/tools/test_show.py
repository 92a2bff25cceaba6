"""``show`` of a tensor: who holds what."""

import re
from inspect import cleandoc
from xml.etree import ElementTree

import numpy as np
import pytest
import strategies
import torch
from backends import common_error, simulated
from hypothesis import given
from hypothesis import strategies as st

import globaltensor as flow
from globaltensor import reference
from globaltensor.sbp import broadcast as B
from globaltensor.sbp import partial_sum as P
from globaltensor.sbp import split

S0, S1 = split(0), split(1)
BOTH = flow.placement("cpu", [0, 1])
SVG = "{http://www.w3.org/2000/svg}"


def picture(data, ranks, sbp, size=None, **options):
    """Return the picture of ``data``, which must be the same on every rank."""

    def program():
        x = flow.tensor(data, placement=flow.placement("cpu", ranks), sbp=sbp)
        return flow.show(x, **options)

    first, *others = flow.simulate(program, size or np.max(ranks) + 1)
    assert all(other.to_svg() == first.to_svg() for other in others)
    return first


def texts(picture):
    elements = ElementTree.fromstring(picture.to_svg()).iter(f"{SVG}text")
    return [element.text.replace("\xa0", " ") for element in elements]


def pieces_in(picture):
    """Read the words in each rank's frame back from the geometry of the SVG."""
    root, pieces = ElementTree.fromstring(picture.to_svg()), {}
    for frame in root.findall(f"{SVG}rect[@rx]"):
        x, y, width, height = (float(frame.get(name)) for name in ("x", "y", "width", "height"))
        assert x + width < float(root.get("width"))
        assert y + height < float(root.get("height"))
        _, rank, *words = (
            word
            for text in root.iter(f"{SVG}text")
            if x < float(text.get("x")) < x + width and y < float(text.get("y")) < y + height
            for word in text.text.split()
        )
        assert int(rank) not in pieces
        pieces[int(rank)] = words
    return pieces


@strategies.seeded(40)
@given(st.data(), strategies.shapes(max_dims=4).filter(lambda shape: np.prod(shape) < 200))
def test_every_rank_is_drawn_with_its_piece(data, shape):
    layout = data.draw(strategies.layouts(len(shape)))
    whole = np.arange(np.prod(shape, dtype=int)).reshape(shape) + 100
    drawn = picture(whole, layout.ranks, layout.flow["sbp"], strategies.WORLD_SIZE, values=True)
    expected = {
        rank: [str(number) for number in piece.ravel()] or ["(empty)"]
        for rank, piece in reference.pieces(whole, *layout).items()
    }
    assert pieces_in(drawn) == expected
    frame = [line for line in str(drawn).splitlines() if line.endswith(("|", "+"))]
    assert len(set(map(len, frame))) == 1
    in_text = re.findall(r"(?<![:\d])[12]\d\d(?![:\d])", "\n".join(frame))
    assert sorted(in_text) == sorted(w for words in expected.values() for w in words if len(w) == 3)


def test_uneven_and_empty_pieces_and_outsiders():
    assert str(picture([[1, 2, 3]], [[4, 0], [1, 2]], [S0, S1], size=6)) == cleandoc("""
        shape (1, 3), ranks [[4, 0], [1, 2]], sbp (split(0), split(1))
                   cols 0:2   cols 2:3
                 +----------+----------+
        rows 0:1 |  rank 4  |  rank 0  |
                 |    1 2   |     3    |
                 +----------+----------+
        rows 1:1 |  rank 1  |  rank 2  |
                 | (empty)  | (empty)  |
                 +----------+----------+
        outside the placement: ranks 3, 5
    """)


def test_many_values_become_ranges_in_order():
    assert str(picture(np.zeros((3, 5, 9)), [[0, 1], [2, 3]], [S1, S0])) == cleandoc("""
        shape (3, 5, 9), ranks [[0, 1], [2, 3]], sbp (split(1), split(0))
                          [..., 0:9]
                        +------------+
        [0:2, 0:3, ...] |   rank 0   |
                        +------------+
        [0:2, 3:5, ...] |   rank 2   |
                        +------------+
        [2:3, 0:3, ...] |   rank 1   |
                        +------------+
        [2:3, 3:5, ...] |   rank 3   |
                        +------------+
    """)


def frames(picture):
    rectangles = ElementTree.fromstring(picture.to_svg()).findall(f"{SVG}rect[@rx]")
    return [(float(each.get("width")), float(each.get("height"))) for each in rectangles]


def test_pieces_are_to_scale():
    (three, _), (two, _) = frames(picture(np.zeros(5), [0, 1], S0, values=False))
    assert three / two == pytest.approx(3 / 2)
    (width, height), _ = frames(picture(np.zeros((800, 600)), [0, 1], S0))
    assert width / height == pytest.approx(600 / 400)
    (width, height), _ = frames(picture(np.zeros((800, 600)), [0, 1], S1))
    assert width / height == pytest.approx(300 / 800)


def test_a_caption_wraps_to_the_width_of_its_picture():
    drawn = picture(np.zeros((2, 2)), [[0], [1]], [S0, B], name="a long name " * 5)
    assert float(ElementTree.fromstring(drawn.to_svg()).get("width")) < 200
    assert "shape (2, 2)," in "|".join(texts(drawn))


def test_sums_and_copies_differ_without_colour():
    drawn = picture(1.5, [[0, 1], [2, 3]], [B, P], values=False)
    assert "| (rank 0 = rank 2) + (rank 1 = rank 3) |" in str(drawn)
    assert "".join(texts(drawn)).endswith("(rank 0=rank 2)+(rank 1=rank 3)")
    assert "dasharray" in drawn.to_svg()
    assert "dasharray" not in picture(1.5, [0, 1], B).to_svg()


def test_many_ranks_fit_the_page():
    text = str(picture(np.zeros((4, 64)), np.arange(64).reshape(8, 8), [B, S1]))
    assert text.startswith("shape (4, 64), ranks 0-63 in a grid of 8 x 8, sbp")
    assert "[0:4, 56:64] | rank 7 = rank 15 = ... = rank 63 |" in text
    assert max(map(len, text.splitlines())) <= 100


def test_ranks_in_no_pattern_are_all_named():
    text = str(picture(0, [0, 1, 2, 5, 4], P, values=False))
    assert "rank 0 + rank 1 + rank 2 + rank 5 + rank 4" in text


def test_copies_that_differ_beyond_the_digits_shown_are_flagged():
    def program():
        x = flow.ones(2, placement=BOTH, sbp=B)
        x.to_local().add_(1e-6 * flow.env.get_rank())
        return str(flow.show(x))

    assert "rank 0 != rank 1" in flow.simulate(program)[0]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (torch.tensor([True, False]), ["True", "False"]),
        (torch.tensor([2**62, -1]), [str(2**62), "-1"]),
        (torch.tensor([-0.0, 1 / 3, 1e9, -torch.inf]), ["0", "0.3333", "1e+09", "-inf"]),
        (torch.tensor([0.5], dtype=torch.float8_e5m2), ["0.5"]),
        (torch.tensor([1 + 2j]), ["1+2j"]),
    ],
    ids=lambda value: str(getattr(value, "dtype", "")),
)
def test_values_of_each_kind(data, words):
    assert pieces_in(picture(data, [0], B)) == {0: words}


def test_views_show_their_current_values():
    def program():
        x = flow.tensor([1j, 2j, 3j], placement=BOTH, sbp=S0)
        view = x[1:].conj()
        x.mul_(2)
        return flow.show(view)

    assert pieces_in(flow.simulate(program)[0]) == {0: ["0-4j"], 1: ["0-6j"]}


def test_a_name_stays_text():
    name = '</text><script>alert("&amp;")</script>]]>\x00\n'
    drawn = picture([1], [0], B, name=name)
    shown = name.replace("\x00\n", r"\x00\n")
    assert "".join(texts(drawn)).startswith(shown)
    assert str(drawn).startswith(shown)
    for markup in (drawn._repr_html_(), drawn._repr_svg_()):
        tags = {each.tag.removeprefix(SVG) for each in ElementTree.fromstring(markup).iter()}
        assert tags <= {"div", "svg", "title", "desc", "text", "rect"}


def test_one_rank_alone_can_show_ranges_but_not_values():
    def program(**options):
        x = flow.ones(2, placement=BOTH, sbp=S0)
        return flow.env.get_rank() == 0 and str(flow.show(x, **options))

    assert "items 1:2" in flow.simulate(lambda: program(values=False))[0]
    with pytest.raises(flow.OutOfStepError, match="rank 0: show"):
        flow.simulate(program)


def test_tensors_without_values_to_collect():
    def on_meta(**options):
        return flow.show(flow.ones(2, placement=flow.placement("meta", [0, 1]), sbp=S0), **options)

    returned = flow.simulate(lambda: flow.ones(2, placement=BOTH, sbp=S0))[0]
    assert pieces_in(flow.simulate(on_meta)[0]) == pieces_in(flow.show(returned)) == {0: [], 1: []}
    assert '"meta"' in common_error(simulated(lambda: on_meta(values=True)), ValueError)
    with pytest.raises(ValueError, match="inside simulate"):
        flow.show(returned, values=True)


def test_bad_arguments():
    with pytest.raises(TypeError, match="not a local tensor"):
        flow.show(flow.ones(2))
    with pytest.raises(TypeError, match="not a list"):
        flow.show([1])
    with pytest.raises(TypeError, match="must be a str"):
        picture([1], [0], B, name=3)
