"""A stage as any gRPC client sees it."""

import random
from array import array

import grpc
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from stagewise_proto import framing
from stagewise_proto.errors import StagewiseError
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_proto.v1.stage_pb2_grpc import StageStub


def load_id(stub):
    return stub.Info(pb.InfoRequest()).loaded.load_id


def allocate(stub):
    return stub.Allocate(pb.AllocateRequest(page_size=16, pages=[4], load_id=load_id(stub)))


def ints(*values):
    return array("i", values).tobytes()


def step(**changes):
    sampling = pb.Sampling(
        rows=ints(1), temperatures=bytes(4), top_ps=array("f", [1]).tobytes(), top_ks=ints(0), seeds=bytes(8)
    )
    tables = [pb.PageTable(counts=ints(1), pages=ints(3))]
    fields = {"token_ids": ints(5, 6), "starts": ints(0), "lengths": ints(2), "tables": tables, "sampling": sampling}
    return pb.Step(**{"epoch": 9} | fields | changes)


@pytest.fixture(scope="module")
def channel(stages):
    with grpc.insecure_channel(stages[0].address) as channel:
        yield channel


@pytest.fixture(scope="module")
def stub(channel, model):
    stub = StageStub(channel)
    limits = pb.StepLimits(tokens=8, sequences=2, context=64)
    source, layers = pb.ModelSource(name=str(model)), pb.LayerRange(start=0, end=6)
    stub.Load(pb.LoadRequest(model=pb.ModelSpec(source=source, dtype="float32"), layers=layers, limits=limits))
    allocate(stub)
    return stub


def send(stub, frame, *more):
    """Open an epoch, send one frame and return the next event."""
    events = stub.Open(pb.OpenRequest(epoch=9, load_id=load_id(stub)), timeout=20)
    try:
        assert next(events).HasField("ready")
        stub.Forward.future(iter([frame, *more])).exception()
        event = next(events)
        return next(events) if event.HasField("failure") else event  # Which raises.
    finally:
        events.cancel()


def test_a_cancelled_step_is_passed_on_without_being_computed(stub, reference):
    events = stub.Open(pb.OpenRequest(epoch=9, load_id=load_id(stub)), timeout=20)
    assert next(events).HasField("ready")
    stub.Cancel(pb.CancelRequest(epoch=9, numbers=[0, 2**63]))
    stub.Cancel(pb.CancelRequest(epoch=8, numbers=[2]))  # That of another epoch means nothing here.
    steps = step(number=0), pb.Step(epoch=9, number=1, cancelled=True), step(number=2)
    stub.Forward(iter([pb.Frame(step=each) for each in steps]))
    results = [next(events).result for _ in steps]
    events.cancel()
    assert [(result.number, result.cancelled) for result in results] == [(0, True), (1, True), (2, False)]
    assert [result.token_ids for result in results] == [b"", b"", ints(reference.logprobs([5, 6])[-1].argmax())]


def test_reflection_and_health(channel):
    database = ProtoReflectionDescriptorDatabase(channel)
    assert {"stagewise.v1.Stage", "grpc.health.v1.Health"} <= set(database.get_services())
    assert "Forward" in DescriptorPool(database).FindServiceByName("stagewise.v1.Stage").methods_by_name
    for service in "", "stagewise.v1.Stage":
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service))
        assert reply.status == health_pb2.HealthCheckResponse.SERVING


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (pb.Frame(step=step(number=1)), "expected step 0"),
        (pb.Frame(step=step(token_ids=ints(5, 330))), "token_ids must lie in 0..329"),
        (pb.Frame(step=step(token_ids=ints(*range(9)))), "1 to 8 tokens"),
        (pb.Frame(step=step(lengths=ints(1))), "add up"),
        (pb.Frame(step=step(starts=ints(15))), "page counts"),
        (pb.Frame(step=step(starts=ints(63))), "64 positions"),
        (pb.Frame(step=step(tables=[pb.PageTable(counts=ints(1), pages=ints(4))])), "pages must lie in 0..3"),
        (pb.Frame(step=step(tables=[])), "one page table"),
        (pb.Frame(step=step(sampling=pb.Sampling(rows=ints(2)))), "rows must lie in 0..1"),
        (pb.Frame(step=step(activations=[pb.Tensor(name="hidden")])), "tensors must be"),
        (pb.Frame(step=step(), data=b"x"), "more than the 0 activation bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_step_ends_the_epoch_and_the_stage_lives(stub, reference, frame, message):
    with pytest.raises(grpc.RpcError) as caught:
        send(stub, frame)
    assert message in caught.value.details()
    result = send(stub, pb.Frame(step=step())).result
    assert result.token_ids == ints(reference.logprobs([5, 6])[-1].argmax())
    assert [timing.compute_seconds > 0 for timing in result.timings] == [True]


def test_no_mutation_of_a_step_harms_the_stage(stub):
    """A field that is set out of range or resized must be refused."""
    generator, good = random.Random(0), send(stub, pb.Frame(step=step())).result
    beyond = {"token_ids": 330, "starts": 63, "lengths": 3, "counts": 2, "pages": 4, "rows": 2, "top_ks": 331}
    for _ in range(300):
        message = step()
        owners = [message, message.tables[0], message.sampling]
        owner, name = generator.choice(
            [(x, f.name) for x in owners for f, value in x.ListFields() if type(value) is bytes]
        )
        data = bytearray(getattr(owner, name))
        if name != "seeds" and generator.random() < 0.6:
            bad = [-1, -(2**31), 2**31 - 1, beyond[name]] if name in beyond else [-1, 0x7FC00000, 0x7F800000, -(2**23)]
            at = 4 * generator.randrange(len(data) // 4)
            data[at : at + 4] = ints(generator.choice(bad))
        else:
            size = generator.choice([size for size in range(40) if size != len(data)])
            data = (data * 10)[:size]
        setattr(owner, name, bytes(data))
        with pytest.raises(grpc.RpcError, match="malformed step"):
            send(stub, pb.Frame(step=message))

    assert send(stub, pb.Frame(step=step())).result.token_ids == good.token_ids


def test_no_frames_harm_a_later_stage(model, stages):
    """Wrong sizes and tensors are refused. Random bytes may happen to be a valid step."""
    generator = random.Random(0)
    spec, limits = (
        pb.ModelSpec(source=pb.ModelSource(name=str(model)), dtype="float32"),
        pb.StepLimits(tokens=8, sequences=2, context=64),
    )
    with grpc.insecure_channel(stages[1].address) as other:
        stub = StageStub(other)
        stub.Load(pb.LoadRequest(model=spec, layers=pb.LayerRange(start=3, end=6), limits=limits))
        allocate(stub)
        message, size = step(activations=[pb.Tensor(name="hidden", dtype="float32", shape=[2, 120])]), 960
        good = pb.Frame(step=message, data=array("f", range(240)).tobytes())
        expected = send(stub, good).result.token_ids
        for _ in range(100):
            sizes = [
                generator.choice([0, 1, 479, 961, framing.FRAME_BYTES + 1]) for _ in range(generator.randint(1, 2))
            ]
            frames = [pb.Frame(step=None if i else message, data=bytes(each)) for i, each in enumerate(sizes)]
            assert sum(sizes) != size
            with pytest.raises(grpc.RpcError, match=r"step 0 (ended after|has more than|has a frame without)"):
                send(stub, *frames)
        for _ in range(100):
            wrong = pb.Tensor(
                name=generator.choice(["hidden", ""]),
                dtype=generator.choice(["float32", "float16", "int8"]),
                shape=generator.choice([[2, 120], [240], [120, 2], [2, 2**32 - 1]]),
            )
            tensors = [wrong] * generator.choice([0, 2] if wrong == message.activations[0] else [1])
            with pytest.raises(grpc.RpcError, match="tensors must be"):
                send(stub, pb.Frame(step=step(activations=tensors), data=good.data))
        for _ in range(200):
            noise = bytearray(good.SerializeToString())
            for _ in range(generator.randint(1, 4)):
                noise[generator.randrange(len(noise) - size)] = generator.randrange(256)
            events = stub.Open(pb.OpenRequest(epoch=9, load_id=load_id(stub)), timeout=20)
            next(events)
            other.stream_unary("/stagewise.v1.Stage/Forward").future(iter([bytes(noise)]), timeout=20).exception()
            events.cancel()
        assert send(stub, good).result.token_ids == expected


def test_a_step_from_another_epoch_is_refused_without_harm(stub):
    events = stub.Open(pb.OpenRequest(epoch=10, load_id=load_id(stub)), timeout=20)
    next(events)
    assert "epoch 9 is not open" in stub.Forward.future(iter([pb.Frame(step=step())])).exception().details()
    stub.Forward(iter([pb.Frame(step=step(epoch=10))]))
    assert next(events).result.epoch == 10
    events.cancel()


def test_new_cache_tensors_get_a_new_fingerprint(stub):
    assert allocate(stub).fingerprint != allocate(stub).fingerprint


def test_a_router_cannot_use_what_another_has_loaded(stub):
    for call in (
        lambda: stub.Allocate(pb.AllocateRequest(page_size=16, pages=[4], load_id="earlier")),
        lambda: next(stub.Open(pb.OpenRequest(epoch=9, load_id="earlier"))),
    ):
        with pytest.raises(grpc.RpcError, match="Another router has loaded it"):
            call()


@pytest.mark.parametrize("sizes", [[], [10], [framing.FRAME_BYTES], [framing.FRAME_BYTES + 1, 3, 2_000_000]])
def test_frames_join_to_what_was_split(sizes):
    tensors = [random.Random(size).randbytes(size) for size in sizes]
    messages = list(framing.split(step(), map(memoryview, tensors)))
    assert [pb.Frame.FromString(each).SerializeToString() for each in messages] == messages
    assert b"".join(pb.Frame.FromString(each).data for each in messages) == b"".join(tensors)
    frames = map(framing.parse, [*messages, pb.Frame(step=step(number=1)).SerializeToString()])
    joined = bytearray(sum(sizes))
    framing.join(next(frames), frames, memoryview(joined))
    assert joined == b"".join(tensors)
    assert next(frames).step.number == 1


def test_a_step_cut_short_is_an_error():
    with pytest.raises(StagewiseError, match="after 2 of 5"):
        framing.join(
            framing.Frame(step(), b"ab", True), iter([framing.Frame(step(), b"", True)]), memoryview(bytearray(5))
        )
