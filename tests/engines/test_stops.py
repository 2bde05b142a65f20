from hypothesis import given, settings
from hypothesis import strategies as st

from engines.stops import StopFilter


def test_only_a_possible_start_of_a_stop_is_held_back():
    stops = StopFilter(["is Paris"])
    assert [stops.feed(piece) for piece in ("France", " is", " big", " i")] == ["France", " ", "is big", " "]
    assert stops.flush() == "i"


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.lists(st.text("ab", max_size=4)), st.lists(st.text("ab", min_size=1, max_size=4), max_size=3))
def test_any_cutting_gives_the_text_before_the_first_complete_stop(pieces, stops):
    whole = "".join(pieces)
    expected = whole
    for end in range(len(whole) + 1):
        if ending := [stop for stop in stops if whole[:end].endswith(stop)]:
            expected = whole[: end - max(map(len, ending))]
            break
    stop_filter, shown = StopFilter(stops), ""
    for piece in pieces:
        shown += stop_filter.feed(piece)
        if stop_filter.matched:
            break
    assert shown + stop_filter.flush() == expected
