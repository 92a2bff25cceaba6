"""``show`` of a conversion: its arrows are the messages that ranks really send."""

import re
from collections import Counter
from xml.etree import ElementTree

import numpy as np
import pytest
import strategies
from backends import common_error, processes, results, simulated
from hypothesis import given
from hypothesis import strategies as st

import globaltensor as flow
from globaltensor._world.current import current_world
from globaltensor.sbp import broadcast as B
from globaltensor.sbp import partial_sum as P
from globaltensor.sbp import split

S0, S1 = split(0), split(1)
SVG = "{http://www.w3.org/2000/svg}"
ARROW = re.compile(r"rank (\d+) -> rank (\d+): \[.*\], ([\d,]+) bytes?")


def ones(*shape, sbp, type="cpu"):
    return flow.ones(*shape, placement=flow.placement.all(type), sbp=sbp)


def arrows_in(text):
    return Counter((int(a), int(b), int(n.replace(",", ""))) for a, b, n in ARROW.findall(text))


def sent_by(convert):
    """Return the result, and the messages that this rank has handed to its world."""
    world, sent = current_world(), Counter()
    transfer = world.transfer

    def noting(intent, members, device, sends, receives):
        sends = list(sends)
        sent.update((world.rank, to, data.nbytes) for ranks, data in sends for to in ranks)
        transfer(intent, members, device, sends, receives)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(world, "transfer", noting)
        return convert(), sent


def frames_in(root):
    """Return the rank, the left and right edge, and the top of each piece."""
    frames = root.findall(f"{SVG}rect[@rx]")
    labels = (x.text for x in root.iter(f"{SVG}text") if re.fullmatch(r"rank\s\d+", x.text))
    return [
        (
            int(label.split()[1]),
            x := float(f.get("x")),
            x + float(f.get("width")),
            float(f.get("y")),
        )
        for label, f in zip(labels, frames, strict=True)
    ]


@strategies.seeded(60)
@given(st.data(), strategies.shapes(max_dims=3).filter(lambda shape: np.prod(shape) < 200))
def test_the_arrows_and_the_pieces_are_those_of_to_global(data, shape):
    source, target = data.draw(strategies.layout_pairs(len(shape)))
    whole = np.arange(np.prod(shape, dtype=int)).reshape(shape) + 100
    placement, sbp = target.flow["placement"], target.flow["sbp"]

    def program():
        x = flow.tensor(whole, **source.flow)
        drawn = flow.show(x, to=sbp, placement=placement, values=True)
        y, sent = sent_by(lambda: x.to_global(placement, sbp))
        return drawn, sent, *(str(flow.show(each, values=True)) for each in (x, y))

    ranks = flow.simulate(program, strategies.WORLD_SIZE)
    drawn, _, before, after = ranks[0]
    sent = sum((each[1] for each in ranks), Counter())
    assert arrows_in(str(drawn)) == sent
    assert str(drawn).startswith(before)
    assert str(drawn).endswith(after)
    total = sum(size * count for (*_, size), count in sent.items())
    assert (f": {total:,} byte" if total else "nothing is sent") in str(drawn)

    root = ElementTree.fromstring(drawn.to_svg())
    paths, frames = root.findall(f"{SVG}path"), frames_in(root)
    assert arrows_in("\n".join(path[0].text for path in paths)) == sent
    for path in paths:
        sender, receiver = map(int, ARROW.match(path[0].text).groups()[:2])
        x0, y0, x1, y1 = map(float, re.findall(r"[\d.]+", path.get("d"))[:4])
        assert any(r == sender and a < x0 < b and top < y0 for r, a, b, top in frames)
        assert any(r == receiver and a < x1 < b and top > y1 for r, a, b, top in frames)


def test_a_large_sum_is_shared_out_and_passed_on():
    drawn = flow.simulate(lambda: flow.show(ones(3 * 4096, sbp=P), to=B), 3)[0]
    first, second = map(arrows_in, str(drawn).split("and then the sums:"))
    everyone_to_everyone = {(a, b, 4 * 4096): 1 for a in range(3) for b in range(3) if a != b}
    assert first == second == everyone_to_everyone
    assert drawn.to_svg().count(">adds<") == 3


def looking():
    x = ones(2, 2, sbp=P)
    with flow.strict(), flow.global_mode(x.placement), flow.record() as graph:
        drawn = str(flow.show(x, to=B))
    with flow.record() as later:
        x.to_global(sbp=B)
    return drawn, graph.transfers, later.bytes, str(flow.show(x, to=B))


@pytest.mark.parametrize("backend", [simulated, processes])
def test_looking_is_no_transfer_and_leaves_no_total(backend):
    for drawn, transfers, later, again in results(backend(looking)):
        assert "all-reduce: 32 bytes in 2 messages" in drawn
        assert (transfers, later) == ([], 32)
        assert again == f"{drawn}\nThe tensor remembers its sum, so to_global may send less."


def test_without_values_one_rank_or_a_dry_run_can_look():
    def alone():
        x = ones(4, 4, sbp=S0)
        return flow.env.get_rank() == 0 and str(flow.show(x, to=S1, values=False))

    dry = flow.dry_run(lambda: flow.show(ones(4, 4, sbp=S0, type="cuda"), to=S1), 2)
    assert flow.simulate(alone)[0] == str(dry)
    assert arrows_in(str(dry)) == {(0, 1, 16): 1, (1, 0, 16): 1}


def test_a_move_to_meta_sends_nothing():
    def program():
        return flow.show(ones(2, sbp=S0), to=B, placement=flow.placement.all("meta"))

    assert "nothing is sent" in str(flow.simulate(program)[0])


def test_ranks_that_ask_for_different_conversions_are_told():
    def program():
        flow.show(ones(2, 2, sbp=B), to=split(flow.env.get_rank()))

    assert "rank 1: show" in common_error(simulated(program), flow.OutOfStepError)


def test_bad_arguments():
    x = ones(2, sbp=S0)
    with pytest.raises(TypeError, match=r"(?s)sbp must be.*the placement as placement="):
        flow.show(x, to=x.placement)
    with pytest.raises(TypeError, match="placement must be"):
        flow.show(x, placement=[0])
    with pytest.raises(ValueError, match="out of range"):
        flow.show(x, to=S1)
    with pytest.raises(RuntimeError, match="needs data"):
        flow.show(ones(2, sbp=S0, type="meta"), placement=x.placement)
    with pytest.raises(ValueError, match="at most 16 ranks, not 4096"):
        flow.dry_run(lambda: flow.show(ones(4096, 4096, sbp=S0), to=S1), 4096)
