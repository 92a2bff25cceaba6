"""OneFlow's ways to ask whether the ranks mean the same tensor."""

from collections import Counter
from weakref import WeakKeyDictionary

from globaltensor._state import fingerprints
from globaltensor._state.wrapper import Wrapper, state_of
from globaltensor._values.errors import LayoutError
from globaltensor._world.errors import per_rank, type_name
from globaltensor._world.interface import Intent, World

# For each fingerprint, how many tensors that had it have been given an id.
_numbered: WeakKeyDictionary[World, Counter[int]] = WeakKeyDictionary()


def global_id(tensor: Wrapper) -> int:
    """A plain count would differ by rank as soon as one rank had asked alone."""
    if not hasattr(tensor, "_global_id"):
        state = state_of(tensor)
        counts, fingerprint = _numbered.setdefault(state.world, Counter()), state.fingerprint()
        counts[fingerprint] += 1
        tensor._global_id = abs(fingerprints.combine(fingerprint, counts[fingerprint]))
    return tensor._global_id


def check_meta_consistency(tensor: Wrapper) -> None:
    state = state_of(tensor)
    own = f"{type_name(state.spec.meta())}, {state.spec.layout}"
    texts = state.world.share(Intent("check_meta_consistency"), own)
    if len(set(texts)) > 1:
        rule = "A global tensor must have the same dtype, shape and layout on every rank."
        way_out = "Make it with arguments that do not vary by rank, and with check_meta=True."
        raise LayoutError(per_rank(rule, dict(enumerate(texts)), way_out))
