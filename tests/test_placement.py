import itertools
import random

import pytest

from stagewise._launcher import share_cores
from stagewise_proto.errors import StagewiseError
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_router import placement
from stagewise_router.scheduler import SchedulerLimits
from stagewise_router.sizing import Sizing
from support.simulation import FULL, RECURRENT, WINDOW


def description(sizes, embedding=0, head=0, tied=False):
    layers = [pb.Layer(weight_bytes=size, cache_bytes_per_token=2) for size in sizes]
    return pb.ModelDescription(
        groups=[pb.CacheGroup(kind=FULL)],
        layers=layers,
        embedding_bytes=embedding,
        head_bytes=head,
        tied_embedding=tied,
    )


def gpu(name, size=1000):
    return pb.Device(id=name, name="cuda:0", accelerator=True, total_bytes=size, free_bytes=size)


def test_the_split_counts_the_embedding_and_the_head():
    split = placement.choose_split(description([10] * 12, 30, 30), [gpu(name) for name in "abc"], [None] * 3)
    assert [len(part) for part in split] == [3, 6, 3]


def test_the_split_is_as_good_as_brute_force():
    generator = random.Random(0)
    for _ in range(200):
        layers = generator.randint(1, 10)
        model = description([generator.randint(1, 20) for _ in range(layers)], *generator.choices(range(40), k=2))
        devices = [gpu(str(i), generator.choice([100, 240])) for i in range(generator.randint(1, min(layers, 4)))]
        cuts = itertools.combinations(range(1, layers), len(devices) - 1)
        every = [tuple(itertools.starmap(range, itertools.pairwise([0, *each, layers]))) for each in cuts]
        fullest = {
            split: max(placement.weight_bytes(model, p) / d.total_bytes for p, d in zip(split, devices, strict=True))
            for split in every
        }
        assert fullest[placement.choose_split(model, devices, [None] * len(devices))] == min(fullest.values())


def test_a_pinned_stage_keeps_its_range():
    model, devices = description([10] * 12), [gpu(name) for name in "abc"]
    assert placement.choose_split(model, devices, [None, range(2, 3), None]) == (range(2), range(2, 3), range(3, 12))
    with pytest.raises(StagewiseError, match="gap or an overlap"):
        placement.choose_split(model, devices, [range(1, 3), None, None])


def test_a_tied_table_counts_on_both_ends_but_once_on_one_stage():
    model = description([10] * 2, 30, 31, tied=True)
    assert [placement.weight_bytes(model, part) for part in (range(1), range(1, 2), range(2))] == [40, 41, 51]


@pytest.mark.parametrize("text", ["2,3,1", " 2, 3 ,1 ", "0:2,2:5, 5:6"])
def test_ways_of_writing_a_split(text):
    assert placement.parse_split(text) == (range(2), range(2, 5), range(5, 6))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("2,3", "gap at layers 5:6"),
        ("0:2,3:6", "gap at layers 2:3"),
        ("0:4,3:6", "overlap at layers 3:4"),
        ("3:6,0:3", "gap at layers 0:3"),
        ("4,4", "past the last layer"),
        ("6,0", "one layer or more"),
        ("7,-1", "one layer or more"),
        ("3;3", "one layer or more"),
        ("0:3,3", "not a range"),
    ],
)
def test_bad_splits(text, message):
    with pytest.raises(StagewiseError, match=message):
        placement.check_tiling(placement.parse_split(text), 6)


def sizing(model, split, least=1, most=10**6):
    return Sizing(model, split, SchedulerLimits(stages=2, lanes=2, tokens=8, sequences=4), 1, least, most)


def test_the_tightest_device_sizes_the_cache_and_stages_on_one_device_share_it():
    model, split = description([10] * 4), [range(1), range(1, 4)]
    assert sizing(model, split).fit([gpu("a"), gpu("b")], [100, 300], 0.9) == (900 - 300) // 6
    assert sizing(model, split).fit([gpu("a"), gpu("a")], [100, 300], 0.9) == (900 - 400) // 8
    with pytest.raises(StagewiseError, match=r"does not fit.*stage 1.*101 tokens"):
        sizing(model, split, least=101).fit([gpu("a"), gpu("b")], [100, 300], 0.9)


@pytest.mark.parametrize(
    ("least", "most", "pools"),
    [
        (1, 10**6, [834, 166, 8]),  # The window's pool stops at what requests can use, and leaves the rest.
        (950, 10**6, [950, 50, 4]),  # It shrinks further for a long context, down to one request's 35 pages.
        (1, 20, [20, 20, 8]),  # Short requests still get a state each.
    ],
)
def test_each_kind_of_group_has_its_own_bounds(least, most, pools):
    groups = [pb.CacheGroup(kind=FULL), pb.CacheGroup(kind=WINDOW, span=10), pb.CacheGroup(kind=RECURRENT)]
    layers = [
        pb.Layer(cache_bytes_per_token=1),
        pb.Layer(group=1, cache_bytes_per_token=1),
        pb.Layer(group=2, state_bytes=40),
    ]
    hybrid = sizing(pb.ModelDescription(groups=groups, layers=layers), [range(2), range(2, 3)], least, most)
    assert hybrid.pools(hybrid.fit([gpu("a"), gpu("b")], [0, 0], 1.0)) == pools


def test_local_stages_share_the_cores():
    assert [share_cores(8, 3), share_cores(2, 1), share_cores(2, 3)] == [[3, 3, 2], [2], [1, 1, 1]]
